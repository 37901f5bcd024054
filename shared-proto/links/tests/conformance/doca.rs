use crate::rig::Dial;
use kvdock_links::{NodePort, doca};
fn open(arena: *mut [u8]) -> (Box<dyn NodePort>, Dial) {
    let settings = doca::Settings { device: "03:00.0".into(), representor: "3b:00.0".into() };
    // SAFETY: the rig drops its arena last.
    #[allow(unsafe_code)]
    let port = unsafe { doca::Port::new(&settings, arena) }.unwrap();
    (Box::new(port), Box::new(|control_socket| doca::dial(None, control_socket).unwrap()))
}
conforms!(open);
