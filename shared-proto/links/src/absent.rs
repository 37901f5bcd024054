//! Stands in for each driver that is not built, so that no caller needs a `cfg`. All of it refuses.

#![allow(clippy::missing_safety_doc, dead_code, unused_imports)]

use std::io;
use std::sync::Arc;

use kvdock_proto::Link;

use crate::{ControlSocket, HostEnd, NodeEnd, NodePort, absence};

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
            ) -> io::Result<(Box<dyn NodeEnd>, Vec<u8>)> {
                match *self {}
            }
        }
    };
}

pub mod rdma {
    use super::*;

    pub type DevicePort = std::convert::Infallible;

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

    pub fn offers(_: &[DevicePort]) -> Vec<Vec<u8>> {
        Vec::new()
    }

    no_port!();

    impl Port {
        pub unsafe fn new(_: &[DevicePort], _: *mut [u8]) -> io::Result<Self> {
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
