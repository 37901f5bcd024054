//! A reliable queue pair, with a completion queue and a channel of its own.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::time::{SystemTime, UNIX_EPOCH};

use rdma_mummy_sys::{ibv_qp_attr_mask as Mask, *};

use super::address::Address;
use super::{DevicePort, blank, check, made};

/// 4.096 µs times two to this power: a quarter of a second.
const ACK_TIMEOUT: u8 = 16;
/// Soft-RoCE takes 7 for no end.
const RETRIES: u8 = 6;
/// No end: a peer that is not reading is the business of the timeouts above this layer.
const NOT_READY_RETRIES: u8 = 7;
/// The code for 0.12 ms.
const NOT_READY_PAUSE: u8 = 7;
const WORK_PER_POST: usize = 64;
const COMPLETIONS_PER_POLL: usize = 64;

/// Local memory for one work request: its address, key and length.
#[derive(Clone, Copy, Debug)]
pub(super) struct Local(pub u64, pub u32, pub u32);

#[derive(Clone, Copy, Debug)]
pub(super) enum Verb {
    Send,
    /// With the remote address and key.
    Read(u64, u32),
    Write(u64, u32),
}

#[derive(Debug)]
pub(super) struct Queue {
    pair: Option<NonNull<ibv_qp>>,
    completions: Option<NonNull<ibv_cq>>,
    channel: NonNull<ibv_comp_channel>,
    pub device_port: DevicePort,
    pub address: Address,
    /// Work that waits for the next post.
    batch: Vec<(u64, Verb, Local)>,
    is_armed: bool,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Queue {}

impl Queue {
    /// Its peer may read and write the memory that it has keys to only if `is_host`.
    pub fn new(
        device_port: &DevicePort,
        (sends, receives): (u32, u32),
        is_host: bool,
    ) -> io::Result<Self> {
        let (context, domain) =
            (device_port.device.context.as_ptr(), device_port.device.domain.as_ptr());
        // SAFETY: the device is open, the structs are the library's, and each object is kept
        // for `drop` as soon as it is made.
        unsafe {
            let channel = made("make a completion channel", ibv_create_comp_channel(context))?;
            let (device_port, address, batch) =
                (device_port.clone(), device_port.address, Vec::new());
            let mut queue = Self {
                pair: None,
                completions: None,
                channel,
                device_port,
                address,
                batch,
                is_armed: false,
            };
            rustix::io::ioctl_fionbio(queue.signal(), true)?;
            let entries = (sends + receives).cast_signed();
            // Each core has its own interrupt, so that the shards do not all wait behind one.
            let core = i32::try_from(rustix::thread::sched_getcpu()).unwrap_or(0);
            let vector = core % (*context).num_comp_vectors.max(1);
            let completions = ibv_create_cq(context, entries, null_mut(), channel.as_ptr(), vector);
            queue.completions = Some(made("make a completion queue", completions)?);

            let mut wanted: ibv_qp_init_attr = blank();
            (wanted.send_cq, wanted.recv_cq, wanted.sq_sig_all) = (completions, completions, 1);
            (wanted.cap.max_send_wr, wanted.cap.max_recv_wr) = (sends, receives);
            (wanted.cap.max_send_sge, wanted.cap.max_recv_sge) = (1, 1);
            wanted.qp_type = ibv_qp_type::IBV_QPT_RC;
            let pair = made("make a queue pair", ibv_create_qp(domain, &raw mut wanted))?;
            queue.pair = Some(pair);
            queue.address.queue_pair = pair.as_ref().qp_num;
            // Numbers of queue pairs are used again, and an old packet must not fit.
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            queue.address.first_packet = now.subsec_nanos() & 0xff_ffff;

            let remote = ibv_access_flags::IBV_ACCESS_REMOTE_READ
                | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
            let fields = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
            queue.enter(ibv_qp_state::IBV_QPS_INIT, fields, |set| {
                (set.port_num, set.qp_access_flags) =
                    (queue.device_port.port, if is_host { remote.0 } else { 0 });
            })?;
            Ok(queue)
        }
    }

    pub fn connect(&self, peer: &Address, traffic_class: u8) -> io::Result<()> {
        let (own, reads) = (&self.address, self.address.reads.min(peer.reads));
        let fields =
            Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
        let fields = fields | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
        self.enter(ibv_qp_state::IBV_QPS_RTR, fields, |set| {
            (set.dest_qp_num, set.rq_psn) = (peer.queue_pair, peer.first_packet);
            (set.path_mtu, set.max_dest_rd_atomic) = (own.mtu.min(peer.mtu).into(), reads);
            set.min_rnr_timer = NOT_READY_PAUSE;
            let path = &mut set.ah_attr;
            // RoCE needs a global route header. So do some InfiniBand ports, and the rest take one.
            (path.port_num, path.dlid, path.is_global) = (self.device_port.port, peer.lid, 1);
            (path.grh.dgid, path.grh.sgid_index) =
                (ibv_gid { raw: peer.gid }, self.device_port.gid_index);
            (path.grh.hop_limit, path.grh.traffic_class) = (64, traffic_class);
        })?;
        let fields = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        let fields = fields | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(ibv_qp_state::IBV_QPS_RTS, fields, |set| {
            (set.timeout, set.retry_cnt, set.rnr_retry) = (ACK_TIMEOUT, RETRIES, NOT_READY_RETRIES);
            (set.sq_psn, set.max_rd_atomic) = (own.first_packet, reads);
        })
    }

    /// Has all posted work completed, with an error if it has not ended yet.
    pub fn flush(&self) {
        let _ = self.enter(ibv_qp_state::IBV_QPS_ERR, Mask(0), |_| {});
    }

    /// True if it is gone, after which the device does nothing more for it.
    pub fn destroy(&mut self) -> bool {
        // SAFETY: it was made here, and is forgotten once it is destroyed.
        self.pair.take_if(|pair| unsafe { ibv_destroy_qp(pair.as_ptr()) } == 0);
        self.pair.is_none()
    }

    /// # Safety
    /// The memory is registered, and is left alone until `id` completes or this is destroyed.
    pub unsafe fn post_receive(&self, id: u64, Local(addr, lkey, length): Local) -> io::Result<()> {
        let (mut memory, mut refused) = (ibv_sge { addr, length, lkey }, null_mut());
        let mut work =
            ibv_recv_wr { wr_id: id, next: null_mut(), sg_list: &raw mut memory, num_sge: 1 };
        // SAFETY: the caller's promise. The library copies the request.
        check("post a receive", unsafe {
            ibv_post_recv(self.pair()?, &raw mut work, &raw mut refused)
        })
    }

    /// # Safety
    /// As for [`Self::post_receive`].
    pub unsafe fn push(&mut self, id: u64, verb: Verb, local: Local) {
        self.batch.push((id, verb, local));
    }

    /// Posts all that has been pushed. After an error some of it never completes.
    pub fn post(&mut self) -> io::Result<()> {
        let posted = self.batch.chunks(WORK_PER_POST).try_for_each(|work| self.post_list(work));
        self.batch.clear();
        posted
    }

    fn post_list(&self, batch: &[(u64, Verb, Local)]) -> io::Result<()> {
        let mut room = [const { MaybeUninit::<(ibv_send_wr, ibv_sge)>::uninit() }; WORK_PER_POST];
        let mut first = null_mut();
        for (&(id, verb, Local(addr, lkey, length)), room) in batch.iter().zip(&mut room).rev() {
            let (opcode, remote_addr, rkey) = match verb {
                Verb::Send => (ibv_wr_opcode::IBV_WR_SEND, 0, 0),
                Verb::Read(address, key) => (ibv_wr_opcode::IBV_WR_RDMA_READ, address, key),
                Verb::Write(address, key) => (ibv_wr_opcode::IBV_WR_RDMA_WRITE, address, key),
            };
            // SAFETY: it is one of the library's structs.
            let (work, piece) = room.write((unsafe { blank() }, ibv_sge { addr, length, lkey }));
            // Some devices read a length of zero as two gigabytes.
            (work.wr_id, work.opcode, work.num_sge) = (id, opcode, (length > 0).into());
            (work.sg_list, work.wr.rdma, work.next) = (piece, rdma_t { remote_addr, rkey }, first);
            first = work;
        }
        // SAFETY: whoever pushed the work vouches for its memory. The library copies the list.
        check("post work", unsafe { ibv_post_send(self.pair()?, first, &mut null_mut()) })
    }

    /// Shows `visit` each completion: its id, and the bytes received or why it failed.
    pub fn poll(&self, mut visit: impl FnMut(u64, Result<u32, String>)) -> io::Result<()> {
        let Some(completions) = self.completions else { return Ok(()) };
        let mut found = [const { MaybeUninit::<ibv_wc>::uninit() }; COMPLETIONS_PER_POLL];
        loop {
            let room = found.len().try_into().unwrap_or(1);
            // SAFETY: there is room for so many.
            let count =
                unsafe { ibv_poll_cq(completions.as_ptr(), room, found.as_mut_ptr().cast()) };
            let count = usize::try_from(count)
                .map_err(|_| io::Error::other("a completion queue failed"))?;
            for completion in found[..count].iter().map(MaybeUninit::as_ptr) {
                // SAFETY: each has its id and status, and on success its length. Each status has
                // a static name.
                unsafe {
                    let result = match (*completion).status {
                        ibv_wc_status::IBV_WC_SUCCESS => Ok((*completion).byte_len),
                        status => {
                            Err(CStr::from_ptr(ibv_wc_status_str(status)).to_string_lossy().into())
                        }
                    };
                    visit((*completion).wr_id, result);
                }
            }
            if count < found.len() {
                return Ok(());
            }
        }
    }

    /// Has the next completion make the signal readable.
    pub fn arm(&mut self) -> io::Result<()> {
        match self.completions.filter(|_| !std::mem::replace(&mut self.is_armed, true)) {
            Some(queue) => {
                // SAFETY: the queue is alive.
                check("ask for an event", unsafe { ibv_req_notify_cq(queue.as_ptr(), 0) })
            }
            None => Ok(()),
        }
    }

    pub fn acknowledge(&mut self) {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is alive and does not block, and an event names a live queue.
        unsafe {
            if ibv_get_cq_event(self.channel.as_ptr(), &raw mut queue, &raw mut context) == 0 {
                ibv_ack_cq_events(queue, 1);
                self.is_armed = false;
            }
        }
    }

    pub fn signal(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps it open for as long as this lives.
        unsafe { BorrowedFd::borrow_raw(self.channel.as_ref().fd) }
    }

    fn pair(&self) -> io::Result<*mut ibv_qp> {
        self.pair.map(NonNull::as_ptr).ok_or(io::ErrorKind::NotConnected.into())
    }

    fn enter(
        &self,
        state: ibv_qp_state::Type,
        fields: Mask,
        fill: impl FnOnce(&mut ibv_qp_attr),
    ) -> io::Result<()> {
        // SAFETY: it is one of the library's structs.
        let mut set: ibv_qp_attr = unsafe { blank() };
        set.qp_state = state;
        fill(&mut set);
        let fields = (fields | Mask::IBV_QP_STATE).0.cast_signed();
        // SAFETY: the pair is alive, and the library copies the struct.
        check("connect a queue pair", unsafe { ibv_modify_qp(self.pair()?, &raw mut set, fields) })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.destroy();
        // SAFETY: they were made here. One that is still in use refuses, and is left.
        unsafe {
            self.completions.map(|queue| ibv_destroy_cq(queue.as_ptr()));
            ibv_destroy_comp_channel(self.channel.as_ptr());
        }
    }
}
