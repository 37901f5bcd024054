//! Stands in for each driver that is not built, so that no caller needs a `cfg`. All of it refuses.

#![allow(clippy::missing_safety_doc, dead_code, unused_imports)]

use std::io;
use std::sync::Arc;

use kvdock_proto::Link;

use crate::{Accepting, ControlSocket, HostEnd, NodePort, absence};

fn refuse<T>(link: Link) -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::Unsupported, absence(link).unwrap_or_default()))
}

macro_rules! no_port {
    () => {
        #[derive(Debug)]
        pub enum Port {}

        impl NodePort for Port {
            fn accept(
                &mut self,
                _: usize,
                _: &Arc<ControlSocket>,
                _: &[u8],
            ) -> io::Result<Box<dyn Accepting>> {
                match *self {}
            }
        }
    };
}

pub mod rdma {
    use super::*;

    #[derive(Clone, Debug)]
    pub enum DevicePort {}

    impl DevicePort {
        pub fn probe(&self, _: usize) -> io::Result<usize> {
            match *self {}
        }
    }

    impl std::fmt::Display for DevicePort {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            match *self {}
        }
    }

    #[derive(Debug, Default)]
    pub struct Devices(());

    impl Devices {
        pub fn device_ports(&self, _: &[String], _: u8) -> io::Result<Vec<DevicePort>> {
            refuse(Link::Rdma)
        }

        pub fn dial(&self, _: &[String], _: &[u8]) -> io::Result<(Box<dyn HostEnd>, Vec<u8>)> {
            refuse(Link::Rdma)
        }
    }

    #[derive(Debug)]
    pub struct Fabric(());

    impl Fabric {
        pub fn new(_: Devices, _: &[String], _: u8) -> Self {
            Self(())
        }

        pub fn refresh(&self) -> io::Result<()> {
            refuse(Link::Rdma)
        }

        pub fn active_ports(&self) -> Vec<DevicePort> {
            Vec::new()
        }

        pub fn offers(&self) -> Vec<Vec<u8>> {
            Vec::new()
        }
    }

    no_port!();

    impl Port {
        pub unsafe fn new(_: &Arc<Fabric>, _: *mut [u8]) -> io::Result<Self> {
            refuse(Link::Rdma)
        }
    }
}

pub mod doca {
    use super::*;

    #[derive(Clone, Debug)]
    pub struct Settings {
        pub device: String,
        pub representor: String,
    }

    pub fn probe(_: &Settings) -> io::Result<String> {
        refuse(Link::Doca)
    }

    pub fn dial(
        _: Option<&str>,
        _: &Arc<ControlSocket>,
    ) -> io::Result<(Box<dyn HostEnd>, Vec<u8>)> {
        refuse(Link::Doca)
    }

    no_port!();

    impl Port {
        pub unsafe fn new(_: &Settings, _: *mut [u8]) -> io::Result<Self> {
            refuse(Link::Doca)
        }
    }
}
