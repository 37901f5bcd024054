//! Finds out what each device holds, decides whether it may be used, and labels it.

use std::io;
use std::ops::Range;

use anyhow::{Context, anyhow, bail, ensure};
use kvdock_core::Memory;
use kvdock_core::flash::{IoKind, Label, LabelError, PAGE, VERSION, migrate, table_pages_in_use};
use kvdock_proto::size;

use super::pages::Pages;
use super::{Blocking, Devices, describe, files};
use crate::config::FlashSettings;

/// So much at each end of a device must be zeroes for it to count as blank.
const PROBE: u64 = 4 << 20;
const MIN_PER_SHARD: u64 = 1 << 20;
const OVERWRITE: &str = "pass --flash-overwrite to erase it";

#[derive(Clone, Copy, Debug)]
enum Contents {
    Blank,
    Ours(Label),
    Damaged,
    OtherVersion(u32),
    Foreign,
    Unreadable,
}

/// The devices, as they were found. Nothing has been written.
#[derive(Debug)]
pub(crate) struct Survey {
    devices: Devices,
    io: Blocking,
    found: Vec<Contents>,
    notes: Vec<Vec<u8>>,
}

impl Survey {
    pub fn new(devices: &Devices) -> anyhow::Result<Self> {
        let io = Blocking::new(devices, PROBE).context("cannot start flash I/O")?;
        let notes = vec![Vec::new(); devices.names.len()];
        let mut survey = Self { devices: devices.clone(), io, found: Vec::new(), notes };
        for (device, name) in devices.names.iter().enumerate() {
            let contents = survey.examine(device).unwrap_or_else(|error| {
                tracing::warn!("cannot read {}: {error}", describe(name));
                Contents::Unreadable
            });
            survey.found.push(contents);
        }
        Ok(survey)
    }

    pub fn label(&self, device: usize) -> Option<&Label> {
        if let Contents::Ours(label) = &self.found[device] { Some(label) } else { None }
    }

    pub fn was_blank(&self, device: usize) -> bool {
        matches!(self.found[device], Contents::Blank)
    }

    pub fn is_damaged(&self, device: usize) -> bool {
        matches!(self.found[device], Contents::Damaged)
    }

    pub fn note(&self, device: usize) -> &[u8] {
        &self.notes[device]
    }

    /// Each with its note.
    pub fn labels(&self) -> impl Iterator<Item = (&Label, &[u8])> {
        (0..self.found.len()).filter_map(|device| Some((self.label(device)?, self.note(device))))
    }

    /// Each device's label for this start, or `None` for one that cannot be read.
    /// `is_stale` says whether a device must be emptied.
    pub fn plan(
        &self,
        settings: &FlashSettings,
        shards: u16,
        is_stale: impl Fn(usize) -> bool,
    ) -> anyhow::Result<Vec<Option<Label>>> {
        let mut labels: Vec<Option<Label>> = Vec::new();
        for (device, name) in self.devices.names.iter().enumerate() {
            let label = self.plan_one(device, settings, shards, &is_stale);
            let label = label.with_context(|| describe(name))?;
            let is_copy = label.is_some_and(|own| labels.iter().flatten().any(|l| l.id == own.id));
            ensure!(!is_copy, "{} is a copy of another; leave one of them out", describe(name));
            labels.push(label);
        }
        Ok(labels)
    }

    fn plan_one(
        &self,
        device: usize,
        settings: &FlashSettings,
        shards: u16,
        is_stale: impl Fn(usize) -> bool,
    ) -> anyhow::Result<Option<Label>> {
        let (actual, name) = (self.devices.size(device)?, describe(&self.devices.names[device]));
        let obstacle = match self.found[device] {
            Contents::Unreadable => return Ok(None),
            Contents::Blank | Contents::Damaged => None,
            Contents::Foreign => Some(
                "it holds data that is not kvdock's, or has lost its first label; name another"
                    .into(),
            ),
            Contents::OtherVersion(version) => Some(format!(
                "it has format version {version}, and this kvdockd reads 1 and {VERSION}; run the one that wrote it"
            )),
            Contents::Ours(label) if label.shards != shards => Some(format!(
                "it was formatted for {0} shards; use --shards {0} with devices that all were",
                label.shards
            )),
            Contents::Ours(label) if settings.size.is_some_and(|size| size != label.size) => {
                let size = size::format(label.size);
                Some(format!("it was formatted with {size}; leave --flash-size out"))
            }
            Contents::Ours(label) if actual < label.size => Some(format!(
                "it is smaller than the {} it was formatted with; restore it",
                size::format(label.size)
            )),
            Contents::Ours(label) if is_stale(device) => {
                return Ok(Some(Label::new(new_id()?, label.size, label.shards)));
            }
            Contents::Ours(label) => return Ok(Some(label)),
        };
        if let Some(obstacle) = obstacle.as_ref().filter(|_| !settings.overwrite) {
            bail!("{obstacle}, or {OVERWRITE}");
        }
        let (size, least) = (settings.size.unwrap_or(actual), MIN_PER_SHARD * u64::from(shards));
        let (has, needs) = (size::format(size), size::format(least));
        ensure!(size >= least, "it has {has}, and {shards} shards need {needs}; set --flash-size");
        let can_grow = self.devices.file(device).is_some_and(files::is_regular);
        ensure!(
            can_grow || size <= actual,
            "it has only {}; lower --flash-size",
            size::format(actual)
        );
        obstacle.inspect(|_| tracing::warn!("erasing {name}"));
        Ok(Some(Label::new(new_id()?, size, shards)))
    }

    /// The most pages that a table of the device has in use. If that cannot be read, it may be all.
    pub fn table_pages(&mut self, device: usize, label: &Label) -> u64 {
        if self.label(device).is_none_or(|found| found.id != label.id) {
            return 0;
        }
        table_pages_in_use(&mut Pages { io: &mut self.io, device }, label)
            .unwrap_or(label.size / PAGE)
    }

    /// Labels the device, and then migrates what an earlier format has left. False if it fails.
    pub fn write(&mut self, device: usize, label: &Label, note: &[u8]) -> anyhow::Result<bool> {
        let name = describe(&self.devices.names[device]);
        if let Some(file) = self.devices.file(device).filter(|file| files::is_regular(file)) {
            files::allocate(file, label.size, self.was_blank(device)).context(name.clone())?;
        }
        if label.zones > 1 && note.is_empty() {
            tracing::info!(
                "migrating {name} to format {VERSION}, which reads a page of each block"
            );
        }
        let written = write_label(&mut self.io, device, label, note)
            .and_then(|()| migrate(&mut Pages { io: &mut self.io, device }, label));
        Ok(written.inspect_err(|error| tracing::error!("cannot use {name}: {error}")).is_ok())
    }

    fn examine(&mut self, device: usize) -> io::Result<Contents> {
        let size = self.devices.size(device)?;
        let mut copies = Vec::new();
        for offset in Label::COPIES.into_iter().filter(|offset| offset + PAGE <= size) {
            let copy = Label::decode(self.read(device, offset..offset + PAGE)?);
            let copy = copy.map(|(label, note)| (label, note.to_vec()));
            if let (Ok((_, note)), false) = (&copy, copies.iter().any(Result::is_ok)) {
                self.notes[device].clone_from(note);
            }
            copies.push(copy.map(|(label, _)| label));
        }
        // The first copy is the later one.
        Ok(match copies[..] {
            [Ok(label), ..] | [Err(LabelError::Damaged), Ok(label)] => Contents::Ours(label),
            [Err(LabelError::Version(version)), ..] | [_, Err(LabelError::Version(version))] => {
                Contents::OtherVersion(version)
            }
            [Err(LabelError::Damaged), Err(LabelError::Damaged)] => Contents::Damaged,
            // Something may have been written over the first copy.
            _ if self.is_blank(device, size)? => Contents::Blank,
            _ => Contents::Foreign,
        })
    }

    /// A file is read wherever it has data, and a device at both ends.
    fn is_blank(&mut self, device: usize, size: u64) -> io::Result<bool> {
        let devices = self.devices.clone();
        let Some(file) = devices.file(device).filter(|file| files::is_regular(file)) else {
            let size = size / PAGE * PAGE;
            let ends = [0..size.min(PROBE), size.saturating_sub(PROBE)..size];
            return ends
                .into_iter()
                .try_fold(true, |all, end| Ok(all && self.is_zero(device, end)?));
        };
        let mut from = 0;
        while let Some(data) = files::next_data(file, from)? {
            let start = data.start / PAGE * PAGE;
            from = data.end.next_multiple_of(PAGE).min(start + PROBE);
            // Direct I/O cannot read a part of a page, and no blank file has one.
            if from > size || !self.is_zero(device, start..from)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn is_zero(&mut self, device: usize, range: Range<u64>) -> io::Result<bool> {
        Ok(self.read(device, range)?.iter().all(|&byte| byte == 0))
    }

    fn read(&mut self, device: usize, range: Range<u64>) -> io::Result<&[u8]> {
        let piece = 0..range.end - range.start;
        self.io.run((device, IoKind::Read, range.start), std::slice::from_ref(&piece))?;
        Ok(self.io.memory().bytes_mut(piece))
    }
}

/// One copy at a time, so that a power cut leaves one whole.
pub(crate) fn write_label(
    io: &mut Blocking,
    device: usize,
    label: &Label,
    note: &[u8],
) -> io::Result<()> {
    label.encode(note, io.memory().bytes_mut(0..PAGE));
    Label::COPIES.into_iter().try_for_each(|offset| {
        io.run((device, IoKind::Write, offset), std::slice::from_ref(&(0..PAGE)))?;
        io.run((device, IoKind::Flush, 0), &[])
    })
}

fn new_id() -> anyhow::Result<[u8; 16]> {
    let mut id = [0; 16];
    getrandom::fill(&mut id).map_err(|error| anyhow!("no random bytes: {error}"))?;
    Ok(id)
}
