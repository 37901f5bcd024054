//! Sessions open, resume, lose their link and end.

use kvdock_proto::fault_point;
use kvdock_proto::{CacheIdentity, CredentialId, Hello, Limits, Refusal, RefusalCode};
use kvdock_proto::{Status, Welcome};

use super::{Action, Shard};
use crate::server::in_flight::Phase;
use crate::server::session::{Attachment, Session};
use crate::{LinkId, LinkMode, Rights, SessionHandle, TenantId};

const SESSIONS_PER_CONNECTION: u64 = 2;

impl Shard {
    /// Opens or resumes a session for a host that has proved the credential in `hello`.
    pub fn handle_link_up(
        &mut self,
        id: LinkId,
        mode: LinkMode,
        hello: &Hello,
    ) -> Result<(SessionHandle, Welcome), Refusal> {
        if hello.shard != self.config.shard {
            return Err(RefusalCode::NoSuchShard.into());
        }
        let resumed = self.resumable(hello);
        self.check_connections(hello.credential, resumed)?;
        let position = match resumed {
            Some(position) => position,
            None => self.open_session(hello)?,
        };
        self.detach(position, Some(RefusalCode::Superseded));
        self.attachments += 1;
        let session = &mut self.sessions[position];
        session.link = Some(Attachment { id, mode, attachment: self.attachments });
        session.known_epoch = self.config.epoch;
        let welcome = Welcome {
            incarnation: self.config.incarnation,
            epoch: self.config.epoch,
            session: session.id,
            shards: self.config.shards,
            limits: session.limits,
            resumed: resumed.is_some(),
        };
        Ok((SessionHandle { position, attachment: self.attachments }, welcome))
    }

    /// The link is lost, or the driver ends it for `cause`. Its transfers are quarantined.
    pub fn handle_link_down(&mut self, handle: SessionHandle, cause: Option<RefusalCode>) {
        if self.session(handle).is_some() {
            self.drop_link(handle.position, cause);
        }
    }

    /// The host will not resume this session.
    pub fn handle_goodbye(&mut self, handle: SessionHandle) {
        if self.session(handle).is_some() {
            self.end_session(handle.position, None);
        }
    }

    /// Binds one of the session's namespace slots to `identity`.
    pub fn handle_register(&mut self, handle: SessionHandle, slot: u16, identity: &CacheIdentity) {
        let Some((&Session { tenant, credential, .. }, _)) = self.session(handle) else { return };
        let config = &self.config.tenants[tenant];
        let is_own = identity.tenant == config.name || fault_point!(RegisterAnyTenant);
        let is_allowed = config.credential(credential).is_some_and(|credential| {
            credential.models.as_ref().is_none_or(|models| {
                models.contains(&identity.weights) || fault_point!(IgnoreModelList)
            })
        });
        self.sessions[handle.position].bind(slot, &mut self.cache.dram.namespaces, |namespaces| {
            if is_own {
                is_allowed.then_some(()).ok_or(Status::Denied)?;
                Ok(namespaces.register((tenant, config), identity))
            } else {
                Err(Status::WrongTenant)
            }
        });
    }

    /// The host says what people call the model in one of its slots.
    pub fn handle_model_name(&mut self, handle: SessionHandle, slot: u16, name: &str) {
        if let Some((session, _)) = self.session(handle).filter(|(own, _)| own.rights.write)
            && let Ok(namespace) = session.namespace(slot)
        {
            self.cache.dram.namespaces.name_model(namespace, name);
        }
    }

    /// Ends the credential's sessions, and refuses it from now on.
    pub fn retire_credential(&mut self, credential: CredentialId) {
        for tenant in &mut self.config.tenants {
            tenant.credentials.retain(|other| other.id != credential);
        }
        let cause = Some(RefusalCode::CredentialRetired);
        self.end_sessions(cause, |session| {
            session.credential == credential && !fault_point!(KeepRetiredSessions)
        });
    }

    pub(super) fn session(&self, handle: SessionHandle) -> Option<(&Session, Attachment)> {
        let session = self.sessions.get(handle.position)?;
        Some((session, session.link.filter(|link| link.attachment == handle.attachment)?))
    }

    /// Takes a session off its link, and keeps it for a resume.
    pub(super) fn drop_link(&mut self, position: usize, cause: Option<RefusalCode>) {
        self.detach(position, cause);
        self.sessions[position].lapses_at = self.now + u64::from(self.config.resume_ms);
    }

    pub(super) fn end_sessions(
        &mut self,
        cause: Option<RefusalCode>,
        is_over: impl Fn(&Session) -> bool,
    ) {
        for position in 0..self.sessions.capacity() {
            if self.sessions.get(position).is_some_and(&is_over) {
                self.end_session(position, cause);
            }
        }
    }

    fn end_session(&mut self, position: usize, cause: Option<RefusalCode>) {
        self.detach(position, cause);
        let session = self.sessions.remove(position).id;
        self.reservations.end_where(&mut self.cache.dram, |own, _| own.session == session);
    }

    fn detach(&mut self, position: usize, cause: Option<RefusalCode>) {
        let session = &mut self.sessions[position];
        let Some(link) = session.link.take() else { return };
        session.unbind_all(&mut self.cache.dram.namespaces);
        if let Some(cause) = cause {
            self.counters[session.tenant].count_closed_link(cause);
            self.actions.push_back((link.id, Action::Close(cause)));
        }
        self.held_back.retain(|held| held.session_position != position);
        for id in self.requests.ids() {
            let in_flight = &self.requests[id];
            match in_flight.phase {
                _ if in_flight.origin.session_position != position => {}
                Phase::Transferring => self.quarantine(id),
                Phase::Waiting => self.drop_waiting(id),
                _ => {}
            }
        }
    }

    fn resumable(&self, hello: &Hello) -> Option<usize> {
        let resume = hello.resume.filter(|resume| resume.incarnation == self.config.incarnation)?;
        let (position, session) = self.sessions.iter().find(|(_, s)| s.id == resume.session)?;
        let same_limits = hello.limits.agree(self.limits_for(session.tenant)) == Ok(session.limits);
        ((session.credential == hello.credential || fault_point!(ResumeAnySession)) && same_limits)
            .then_some(position)
    }

    /// No block is larger than its tenant's cap, and a host should know before it sends one.
    fn limits_for(&self, tenant: TenantId) -> Limits {
        let max_block = self.config.largest_block(self.cache.dram.account(tenant).share.cap);
        Limits { max_block, ..self.config.limits }
    }

    /// Whether it waits for a resume with nothing to resume.
    fn is_empty(&self, session: &Session) -> bool {
        session.link.is_none()
            && (!session.dedup.has_live_records() || fault_point!(DropLiveSession))
            && !self.reservations.any_of(session.id)
    }

    fn drop_an_empty_session(&mut self) {
        let empty = self.sessions.iter().find(|(_, session)| self.is_empty(session));
        if let Some((position, _)) = empty {
            self.sessions.remove(position);
        }
    }

    fn find_credential(&self, id: CredentialId) -> Option<(TenantId, Rights)> {
        let mut tenants = self.config.tenants.iter().enumerate();
        tenants.find_map(|(tenant, config)| Some((tenant, config.credential(id)?.rights)))
    }

    /// A session that is `resumed` gives up any link that it has.
    fn check_connections(
        &mut self,
        id: CredentialId,
        resumed: Option<usize>,
    ) -> Result<(), RefusalCode> {
        let Some((tenant, _)) = self.find_credential(id) else { return Ok(()) };
        let Some(most) = self.config.tenants[tenant].connections else { return Ok(()) };
        let others =
            self.sessions.iter().filter(|&(at, s)| s.tenant == tenant && Some(at) != resumed);
        let linked = others.clone().filter(|(_, session)| session.link.is_some()).count() as u64;
        // Those that wait for a resume take the shard's slots too.
        let kept = others.filter(|(_, session)| !self.is_empty(session)).count() as u64;
        if (linked < most || fault_point!(IgnoreConnectionLimit))
            && kept < most.saturating_mul(SESSIONS_PER_CONNECTION)
        {
            return Ok(());
        }
        self.counters[tenant].count_closed_link(RefusalCode::OverLimit);
        Err(RefusalCode::OverLimit)
    }

    fn open_session(&mut self, hello: &Hello) -> Result<usize, Refusal> {
        let (tenant, rights) =
            self.find_credential(hello.credential).ok_or(RefusalCode::BadToken)?;
        let limits = hello.limits.agree(self.limits_for(tenant))?;
        if self.sessions.len() >= self.config.max_sessions {
            self.drop_an_empty_session();
        }
        let id = if self.sessions.len() < self.config.max_sessions {
            self.config.session_ids.next().ok_or(RefusalCode::Exhausted)
        } else {
            Err(RefusalCode::Overloaded)
        };
        let id = id.inspect_err(|&cause| self.counters[tenant].count_closed_link(cause))?;
        Ok(self.sessions.insert(Session::new(id, (hello.credential, rights), tenant, limits)))
    }
}
