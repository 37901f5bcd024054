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
        let fabric = std::sync::Arc::new(rdma::Fabric::new(node, &[], 0));
        fabric.refresh().unwrap();
        let offer = fabric.offers().remove(0);
        // SAFETY: the rig drops its port before its arena.
        let port = unsafe { rdma::Port::new(&fabric, arena) }.unwrap();
        (Box::new(port), Box::new(move |_| host.dial(&[], &offer).unwrap()))
    }

    conforms!(open, #[ignore = "needs an RDMA device; the vm profile has one"]);

    #[test]
    #[ignore = "needs an RDMA device; the vm profile has one"]
    fn the_caller_does_not_wait_for_a_host_whose_address_does_not_resolve() {
        let mut rig = crate::rig::Rig::new(open);
        // The last byte of its GID.
        let mut stranger = rig.accept_edited(|details| details[20] ^= 0x80);
        assert!(stranger.poll().is_none());
        drop(rig.link());
        let failure = rig.finish(&mut *stranger).unwrap_err().to_string();
        assert!(failure.contains("cannot connect a queue pair"), "{failure}");
    }
}
