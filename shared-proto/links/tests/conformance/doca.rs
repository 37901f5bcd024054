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

#[test]
#[allow(unsafe_code)]
fn a_forked_child_is_refused_what_its_parent_has_used() {
    unsafe extern "C" {
        fn fork() -> i32;
        fn _exit(status: i32) -> !;
    }
    let socket = std::os::unix::net::UnixStream::pair().unwrap().0;
    let socket = std::sync::Arc::new(kvdock_links::ControlSocket::new(socket.into()));
    let _parents = doca::dial(None, &socket).unwrap();
    // SAFETY: the child takes no lock but the allocator's, and leaves without running destructors.
    let child = unsafe {
        match fork() {
            0 => _exit(
                doca::dial(None, &socket).is_err_and(|e| e.to_string().contains("forked")).into(),
            ),
            child => rustix::process::Pid::from_raw(child),
        }
    };
    let ended = rustix::process::waitpid(child, rustix::process::WaitOptions::empty());
    assert_eq!(ended.unwrap().unwrap().1.exit_status(), Some(1));
}
