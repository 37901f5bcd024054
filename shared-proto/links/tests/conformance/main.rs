//! The conformance suite of the link drivers: both ends in one process, with no node above them.

mod rig;
mod suite;

/// Runs the suite on the ends that `$open` makes.
macro_rules! conforms {
    ($open:expr $(, #[$attribute:meta])?) => {
        conforms!(@ [$open $(, #[$attribute])?] frames_arrive_in_order_both_ways);
        conforms!(@ [$open $(, #[$attribute])?] copies_of_every_size_land_where_they_should);
        conforms!(@ [$open $(, #[$attribute])?] a_slot_can_be_bound_again);
        conforms!(@ [$open $(, #[$attribute])?] a_place_outside_its_region_fails_only_its_link);
        conforms!(@ [$open $(, #[$attribute])?] a_bad_key_fails_only_its_link);
        conforms!(@ [$open $(, #[$attribute])?] nothing_lands_past_a_fence);
        conforms!(@ [$open $(, #[$attribute])?] nothing_touches_the_arena_past_a_stop);
    };
    (@ [$open:expr $(, #[$attribute:meta])?] $test:ident) => {
        #[test]
        $(#[$attribute])?
        fn $test() {
            crate::suite::$test(crate::rig::Rig::new($open));
        }
    };
}

#[cfg(feature = "doca-double")]
mod doca;

mod shm {
    use kvdock_links::shm;

    conforms!(|_| (
        Box::new(shm::Port { offer: vec![] }),
        Box::new(|control_socket| (shm::dial(control_socket).unwrap(), vec![]))
    ));
}

#[cfg(feature = "rdma")]
mod rdma {
    use kvdock_links::{NodePort, rdma};

    /// Small regions, so that copies are split at their edges on both sides.
    #[allow(unsafe_code)]
    fn open(arena: *mut [u8]) -> (Box<dyn NodePort>, crate::rig::Dial) {
        let [node, host] = [3 << 20, 2 << 20].map(rdma::Devices::with_largest_region);
        let device_ports = node.device_ports(&[], 0).unwrap();
        let offer = rdma::offers(&device_ports).remove(0);
        // SAFETY: the rig drops its port before its arena.
        let port = unsafe { rdma::Port::new(&device_ports, arena) }.unwrap();
        (Box::new(port), Box::new(move |_| host.dial(&[], &offer).unwrap()))
    }

    conforms!(open, #[ignore = "needs an RDMA device; the vm profile has one"]);
}
