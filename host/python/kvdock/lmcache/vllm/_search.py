"""Asks the LMCache server which of a request's chunks it has, and gives them back afterwards."""

import re
import uuid
from dataclasses import dataclass

from ...vllm._insides.request import Request
from ...vllm._lookup import Finder, Found, Search
from ...vllm._messages import Scope
from .._keys import digest
from ._insides import Lookups, Prompt

# The salts that LMCache takes. vLLM's API server takes no others.
_CARRIED_SALT = re.compile(r"[^@/\\\0]{0,128}")


@dataclass(frozen=True, kw_only=True)
class SessionScope(Scope):
    """A scope, and the session in which the server keeps one request's hashes and locks."""

    session: str

    def prompt(self, cache_salt: str, names: list[bytes], tokens_per_block: int) -> Prompt:
        """A chunk's hash covers all before it, so the scope need only be in the first name."""
        names = [digest([self.identity_fields(), cache_salt]).encode() + names[0], *names[1:]]
        # The server's adapter needs the salt as it is, for `kvdock erase` to find the chunks.
        salt = cache_salt if _CARRIED_SALT.fullmatch(cache_salt) else digest(cache_salt)
        return Prompt.of(self.session, salt, names, tokens_per_block)


class ChunkSearch(Search):
    """LMCache locks what a lookup finds. A load unlocks what it reads, and `keep` the rest."""

    def __init__(
        self, finder: Finder, lookups: Lookups, scope: Scope, request: Request, may_load: bool
    ) -> None:
        self._lookups, self._is_settled = lookups, False
        self._locked: tuple[Prompt, int] | None = None
        # The server reuses a session's hashes, and two engines may have requests of one id.
        self.session = uuid.uuid4().hex
        self.is_known_to_server = False
        super().__init__(finder, scope, request, may_load)

    def _name_adapter(self) -> bool:
        if super()._name_adapter():
            self.scope = SessionScope(**vars(self.scope), session=self.session)
        return self.scope is not None

    def _look_up(self) -> None:
        assert isinstance(self.scope, SessionScope)
        layout = self._finder.layout
        [group] = layout.groups
        size, hit = group.tokens_per_block, 0
        if self._limit:
            names = self.names(group, self._limit // size)
            prompt = self.scope.prompt(self._request.cache_salt, names, size)
            self.is_known_to_server = True
            hit = self._lookups.lock(prompt)
            self._locked = prompt, hit
        self.found = Found(layout, [[at < hit for at in range(0, self._limit, size)]])

    def announce(self, start: int, end: int) -> None:
        """A save follows. LMCache has no way to tell other engines of it."""
        self.is_known_to_server = True

    def keep(self, start: int, tokens: int) -> None:
        """Unlocks all but the chunks of one load, once the lookup ends. Later calls do nothing."""
        if not self._is_settled:
            self._is_settled = True
            self.lookup.add_done_callback(lambda _: self._unlock(start, tokens))

    def _unlock(self, start: int, tokens: int) -> None:
        if self._locked:
            prompt, hit = self._locked
            self._lookups.unlock(prompt, 0, self._finder.layout.boundary(start) if tokens else hit)
