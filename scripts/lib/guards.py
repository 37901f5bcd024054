"""Takes each promise's guards out of a copy of the code, one at a time. The simulator must notice."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

SEEDS = 1500
CORE, SHIM = "dpu/core/src", "host/src/engine"
CACHE = f"{CORE}/cache"
FLASH = f"{CACHE}/flash"
HISTORY = "dpu/history/src/lib.rs"


class Guard(NamedTuple):
    promise: str
    file: str
    code: str
    without: str
    command: str = "run"


GUARDS = [
    Guard("whole_or_miss", f"{CACHE}/mod.rs", "|block| block.is_visible()", "|_| true"),
    Guard(
        "whole_or_miss",
        f"{CORE}/stream/direct.rs",
        "&& end.settle()?",
        "&& (end.settle()? || true)",
    ),
    Guard("whole_or_miss", f"{SHIM}/session.rs", "if is_intact(position)", "if true"),
    Guard("reply_correlation", f"{SHIM}/session.rs", "self.requests[0].id == id", "true"),
    Guard("reply_correlation", f"{SHIM}/session.rs", "terms.session != session", "false"),
    Guard("reply_correlation", f"{SHIM}/session.rs", "asked.key != got.key", "false"),
    Guard(
        "reply_budget",
        f"{CORE}/shard/requests.rs",
        "reply_budget: session.limits.max_payload",
        "reply_budget: u32::MAX",
    ),
    Guard(
        "drain_before_reuse",
        f"{CORE}/shard/transfers.rs",
        "exchange.phase = Phase::Quarantined;",
        "exchange.phase = Phase::Quarantined; for pin in &mut exchange.pins { if let Some(slot) = pin.take() { self.cache.dram.unpin(slot) } }",
    ),
    Guard(
        "no_future_slots",
        f"{CORE}/shard/operations.rs",
        "item.generation == generation",
        "true",
    ),
    Guard(
        "pins_hold",
        f"{CACHE}/dram/mod.rs",
        "self.pin(slot);\n        self.unlink(slot);",
        "if self.blocks[slot].pins > 0 && self.blocks[slot].state == State::Committed {"
        " let own = self.blocks[slot].extents; let units = units(self.charge(self.blocks[slot].length));"
        " if let Some(other) = self.extents.allocate(units) { self.blocks[slot].extents = other; self.extents.free(own) } }"
        " self.pin(slot); self.unlink(slot);",
    ),
    Guard(
        "monotonic_ids",
        f"{CORE}/shard/requests.rs",
        "last.ok_or(Status::Exhausted)? + 1",
        "last.map_or(first_ticket - 5, |last| last + 1)",
    ),
    Guard(
        "replay_records_live",
        f"{CORE}/replay.rs",
        "Progress::Finished => Ok(Some(record))",
        "Progress::Finished => Ok(None)",
    ),
    Guard("replay_records_live", f"{CORE}/replay.rs", "record.arguments != arguments()", "false"),
    Guard(
        "replay_records_live",
        f"{CORE}/shard/sessions.rs",
        "!session.replay.has_live_records()",
        "true",
    ),
    Guard("replay_records_live", f"{CORE}/shard/mod.rs", ".min(MAX_CLOCK_STEP_MS)", ""),
    Guard("tenant_scope", f"{CACHE}/policy/shares.rs", "left < share.guaranteed", "false"),
    Guard(
        "tenant_scope",
        f"{CORE}/shard/sessions.rs",
        "session.credential == hello.credential",
        "true",
    ),
    Guard("tenant_scope", f"{CORE}/shard/sessions.rs", "if is_own {", "if true {"),
    Guard(
        "credentials_retire",
        f"{CORE}/shard/sessions.rs",
        "|session| session.credential == credential",
        "|_| false",
    ),
    Guard("epoch_fence", f"{CORE}/shard/requests.rs", "head.epoch != self.config.epoch", "false"),
    Guard(
        "epoch_fence",
        f"{CORE}/shard/sessions.rs",
        "EpochEnded), |_| true",
        "EpochEnded), |_| false",
    ),
    Guard(
        "faults_add_up",
        f"{CORE}/shard/transfers.rs",
        "self.abort_items(id);\n        self.count(id);",
        "self.abort_items(id);",
    ),
    Guard(
        "faults_add_up",
        f"{CORE}/shard/transfers.rs",
        "self.unpin_all(id);\n                self.exchanges.close(id);",
        "self.exchanges.close(id);",
    ),
    Guard(
        "bounded",
        f"{CACHE}/dram/eviction.rs",
        "while self.accounts[tenant].share.held + bytes > cap.max(held)",
        "while false",
    ),
    Guard("bounded", f"{SHIM}/session.rs", "unanswered < terms.limits.window.into()", "true"),
    # A cache that always misses keeps every other promise.
    Guard(
        "liveness",
        f"{CORE}/shard/operations.rs",
        "if names(item, found.generation)",
        "if false",
    ),
    # Flash.
    Guard("no_future_slots", f"{CACHE}/fetch.rs", "!= expected", "!= expected && false"),
    Guard("whole_or_miss", f"{CORE}/shard/waits.rs", "is_durable &= self.cache", "_ = self.cache"),
    Guard(
        "whole_or_miss",
        f"{FLASH}/table.rs",
        "|entry| entry.life == Life::Listed",
        "|entry| entry.life != Life::Writing",
    ),
    Guard(
        "warm_restart",
        f"{FLASH}/staging.rs",
        "kind: IoKind::Flush, offset: 0",
        "kind: IoKind::Read, offset: 2 * PAGE",
    ),
    Guard("pins_hold", f"{FLASH}/table.rs", "!self.pins.contains_key(&slot)", "true"),
    # The cold tier.
    Guard(
        "whole_or_miss",
        f"{CORE}/shard/tiers.rs",
        "forgotten == self.cache.cold.forgotten()",
        "true",
    ),
    Guard(
        "whole_or_miss",
        "dpu/cold/src/load.rs",
        "self.broken_at.max(object.stamp)",
        "0",
    ),
    Guard("whole_or_miss", "dpu/cold/src/load.rs", "chain.next_unlisted()", "None::<Object>"),
    # Tenants.
    Guard("tenant_scope", f"{CORE}/shard/requests.rs", "!session.rights.allow(head.op)", "false"),
    Guard(
        "tenant_scope", f"{CORE}/shard/sessions.rs", "models.contains(&identity.weights)", "true"
    ),
    Guard(
        "bounded",
        f"{CORE}/shard/sessions.rs",
        "linked < most",
        "true",
    ),
    Guard(
        "whole_or_miss",
        f"{CORE}/tenant.rs",
        "self.model_marks.get(weights).unwrap_or(&0)",
        "&0",
    ),
    # A fleet.
    Guard("whole_or_miss", "fleet/src/state.rs", "tenant.mark", "0", "fleet"),
    Guard("whole_or_miss", "fleet/src/state.rs", "member.mark", "0", "fleet"),
    Guard("whole_or_miss", f"{FLASH}/index.rs", "self.missed.voids(&record)", "false", "fleet"),
    Guard(
        "whole_or_miss", HISTORY, "if self.is_own(stamp) => stamp.position", "if true => 0", "fleet"
    ),
    Guard(
        "whole_or_miss", HISTORY, "own.last.run == stamp.run)", "own.first == 0) || true", "fleet"
    ),
    Guard("whole_or_miss", "fleet/src/missed.rs", "missed.node != node ||", "", "fleet"),
    Guard(
        "whole_or_miss",
        f"{SHIM}/router.rs",
        "op.is_some() || !self.routes.nodes[at].is_down",
        "self.routes.nodes[at].weight > 0",
        "fleet",
    ),
    Guard("epoch_fence", f"{SHIM}/mod.rs", "welcome.epoch < epoch", "false", "fleet"),
    Guard(
        "epoch_fence",
        f"{CORE}/stream/handover.rs",
        "self.closing_for.is_none()",
        "false",
        "fleet",
    ),
    Guard("bounded", f"{SHIM}/router.rs", "deadline <= now", "false", "fleet"),
    Guard(
        "liveness",
        "fleet/src/steward.rs",
        "state.pending.as_ref()",
        "None::<&crate::Table>",
        "fleet",
    ),
]


def broken_promises(copy: Path, command: str) -> list[str]:
    """Those that the first failing seeds name."""
    cargo = ["cargo", "build", "--quiet", "--locked", "-p", "kvdock-sim"]
    # Without the core's own assertions, since it is the oracle that is on trial.
    settings = {"RUSTFLAGS": "-Awarnings", "CARGO_PROFILE_DEV_DEBUG_ASSERTIONS": "false"}
    subprocess.run(
        cargo, cwd=copy, check=True, env={**os.environ, **settings, "CARGO_TARGET_DIR": "target"}
    )
    for first in range(0, SEEDS, 50):
        run = [
            f"{copy}/target/debug/kvdock-sim",
            command,
            "--json",
            "--seeds=50",
            f"--first-seed={first}",
        ]
        failures = json.loads(subprocess.run(run, capture_output=True).stdout)["failures"]
        if failures:
            return sorted({failure.split()[0] for failure in failures})
    return []


def main() -> None:
    for guard in GUARDS:
        if Path(guard.file).read_text().count(guard.code) != 1:
            sys.exit(f"{guard.file} no longer has exactly one {guard.code!r}; update {__file__}")
    if "--check" in sys.argv:
        return
    copy = Path(os.environ.get("CARGO_TARGET_DIR", "target"), "guards").resolve()
    tracked = subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard", "-z"], text=True
    )
    for name in filter(os.path.isfile, tracked.split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(name, copy / name)
    unnoticed = 0
    # Arguments pick the guards whose file has one of them in its name.
    for guard in (g for g in GUARDS if any(part in g.file for part in sys.argv[1:] or [""])):
        file, source = copy / guard.file, Path(guard.file).read_text()
        file.write_text(source.replace(guard.code, guard.without))
        broken = broken_promises(copy, guard.command)
        file.write_text(source)
        unnoticed += guard.promise not in broken
        verdict = "noticed" if guard.promise in broken else "UNNOTICED"
        print(f"{verdict:<10}{guard.promise:<21}{guard.code[:50]!r} broke {broken}", flush=True)
    sys.exit(f"{unnoticed} guards can go without their promise failing" if unnoticed else None)


if __name__ == "__main__":
    main()
