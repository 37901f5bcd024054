//! Tries the device out.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::Settings;
use super::channel::Limits;
use super::copies::Tally;
use super::device::Representor;
use super::dma::Job;
use super::engine::{Engine, RETRY};
use super::hub::Hub;
use super::memory::{Map, Spot};
use crate::Region;

const LENGTH: usize = 4096;
const TIMEOUT: Duration = Duration::from_secs(5);

/// Starts a Comch server and has the DMA engine copy a page. Gives the device's limits in one line.
pub fn probe(settings: &Settings) -> io::Result<String> {
    let (region, representor) = (Region::new(2 * LENGTH)?, Representor::open(settings)?);
    let (device, host) = (representor.device().clone(), representor.address.clone());
    let Limits { message, sends, clients, .. } = Limits::of(&device)?;
    // SAFETY: the region is new. It is dropped after the map, and never while a job can run.
    let map = Rc::new(unsafe {
        (&mut *region.bytes())[..LENGTH].fill(0x5a);
        Map::local(&device, region.bytes())?
    });
    let (mut hub, tally) = (Hub::new(Rc::new(Engine::new()?), representor)?, Tally::new(0));
    let length = LENGTH.min(hub.copies.longest());
    let at =
        |offset| Spot { map: map.clone(), address: region.bytes().expose_provenance() + offset };
    // SAFETY: as above.
    unsafe { hub.copies.add(Job { from: at(0), to: at(LENGTH), length, tally: tally.clone() }) };
    let started = Instant::now();
    while tally.has_jobs() {
        if started.elapsed() > TIMEOUT {
            std::mem::forget((hub, map, region));
            return Err(io::Error::other("a DMA copy does not end"));
        }
        hub.pump();
        std::thread::sleep(RETRY);
    }
    tally.check()?;
    // SAFETY: the copy has ended.
    if unsafe { &*region.bytes() }[LENGTH..][..length].iter().any(|&byte| byte != 0x5a) {
        return Err(io::Error::other("a DMA copy gives wrong bytes"));
    }
    let clients = if clients == 0 { "any number of".into() } else { clients.to_string() };
    Ok(format!(
        "device {}, representor {host}: a Comch server starts, with messages of {message} bytes, \
         {sends} send tasks and {clients} clients a shard; a DMA copy works, of up to {} bytes",
        device.address,
        hub.copies.longest(),
    ))
}
