//! Why a client cannot be set up, or why blocks got no answer.

use kvdock_proto::handshake::HandshakeError;
use kvdock_proto::{FrameError, IdentityError, Refusal, RefusalCode, Status};

/// A cause, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The options or the token file cannot be used, or the system refused a thread.
    #[error("{0}")]
    Setup(String),
    /// The identity is not valid.
    #[error(transparent)]
    Identity(#[from] IdentityError),
    /// No connection could be made.
    #[error("{0}; check the address, and that kvdockd is running")]
    Unreachable(String),
    /// The link that was asked for cannot be used.
    #[error("cannot use the link {0}; choose another, or auto")]
    Link(String),
    /// The call's memory is in a [`SharedBuffer`](crate::SharedBuffer) that is retired.
    #[error(
        "a shared buffer is retired, because a node stopped answering in the middle of a copy; \
         reclaim it, or make another"
    )]
    Retired,
    /// The call's memory is in a [`SharedBuffer`](crate::SharedBuffer) from before a fork.
    #[error(
        "a shared buffer was made before this process was forked, so its parent has the same \
         bytes; make another in this process"
    )]
    Inherited,
    /// The node ended the connection, and said why.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The node answered, and did not do what was asked.
    #[error("{0}")]
    Declined(Status),
    /// The peer does not hold the token, so its blocks cannot be trusted.
    #[error("{}", HandshakeError::Impostor)]
    Impostor,
    /// The connection broke.
    #[error("the connection to the node was lost ({0}); see the node's log")]
    Lost(String),
    /// The node sent something that does not answer the request.
    #[error("the node's answer was rejected: {0}")]
    Protocol(String),
    /// TLS could not be set up with the node.
    #[error(
        "{0}; check the node's --tls flags, and KVDOCK_TLS_CA, KVDOCK_TLS_CERT and KVDOCK_TLS_KEY"
    )]
    Tls(String),
    /// The node has an older route table than another has shown.
    #[error("the node has an older route table than the rest of its fleet; see its log")]
    Behind,
    /// These nodes of a fleet may still have the blocks that were to be invalidated or erased.
    #[error("the call was not acknowledged by {}, where the first cause is: {cause}", nodes.join(", ").escape_debug())]
    Unacknowledged {
        /// Their names.
        nodes: Vec<String>,
        /// Why the first did not answer.
        cause: Box<Error>,
    },
    /// The call's deadline passed.
    #[error("the node did not answer in time; check its load, or raise the timeout")]
    TimedOut,
    /// The caller cancelled the call.
    #[error("the call was cancelled")]
    Cancelled,
    /// The call has too many blocks, or too many calls are unfinished.
    #[error("{0}")]
    OverLimit(&'static str),
    /// A fault in the shim itself.
    #[error("the kvdock shim failed; please report this with the panic message")]
    Internal,
}

impl Error {
    pub(crate) fn is_refusal(&self, code: RefusalCode) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.code == code)
    }

    pub(crate) fn is_lack_of_room(&self) -> bool {
        self.is_refusal(RefusalCode::Overloaded) || self.is_refusal(RefusalCode::OverLimit)
    }

    pub(crate) fn no_answer() -> Self {
        Self::Unreachable("the node did not answer a connection".into())
    }

    pub(crate) fn from_frame(error: FrameError) -> Self {
        Self::Protocol(error.to_string())
    }

    pub(crate) fn from_handshake(error: HandshakeError) -> Self {
        match error {
            HandshakeError::Refused(refusal) => Self::Refused(refusal),
            HandshakeError::Impostor => Self::Impostor,
            other => Self::Protocol(other.to_string()),
        }
    }
}
