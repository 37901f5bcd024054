//! `kvdock tenant`: tenants, their limits and their credentials.

pub mod arguments;
mod purge;

use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, ensure};
use kvdock_fleet::admin::{Changed, Request, Source, Tenants, UNKNOWN};
use kvdock_fleet::{Grant, Limits, TenantChange};

pub use self::arguments::Command;
use self::arguments::NewToken;
use crate::cluster::who_is_behind;
use crate::control::{Control, Declined};
use crate::output::{Output, Row, Value};
use crate::secret_file;

/// The end of the year 9999, past which a time cannot be shown.
const LATEST: u64 = 253_402_300_799;

pub fn run(control: &Control, command: &Command) -> anyhow::Result<Output> {
    let (tenant, done, change) = match command {
        Command::List => return Ok(list(&control.ask(&Request::Tenants)?)),
        Command::Add { tenant, new, rights, models, limits } => {
            let (rights, models) = (
                rights.iter().copied().collect(),
                models.iter().map(|model| model.trim().into()).collect(),
            );
            let grant = Grant { rights, models, expires: new.expires.map(from_now) };
            return with_new_token(control, tenant, new, |nonce| TenantChange::Add {
                limits: limits.limits(),
                grant,
                nonce,
            });
        }
        Command::Rotate { tenant, new, credential, grace } => {
            if grace.is_zero() && credential.is_none() && new.resume.is_none() {
                ensure_one_credential(control, tenant)?;
            }
            let (credential, old_expires, expires) =
                (credential.clone(), from_now(*grace), new.expires.map(from_now));
            return with_new_token(control, tenant, new, |nonce| TenantChange::Rotate {
                credential,
                old_expires,
                expires,
                nonce,
            });
        }
        Command::Set { tenant, limits } => {
            ensure!(limits.limits() != Limits::default(), "name a limit to set; see --help");
            (tenant, "has its new limits", TenantChange::Set { limits: limits.limits() })
        }
        Command::Retire { tenant, credential } => {
            let done =
                if credential.is_some() { "no longer has that credential" } else { "is retired" };
            (tenant, done, TenantChange::Retire { credential: credential.clone() })
        }
        Command::Purge { tenant, model, wait } => {
            return purge::run(control, tenant, model.as_deref().map(str::trim), wait);
        }
    };
    let behind = apply(control, tenant, change)?;
    let sentence = format!("tenant {tenant} {done}{}", who_is_behind(&behind));
    Ok(Output::table([("tenant", Value::Text(tenant.clone())), ("behind", Value::List(behind))])
        .with_sentence(sentence))
}

/// A rotation with no grace is for a leak, where a guess could leave the leaked token working.
fn ensure_one_credential(control: &Control, tenant: &str) -> anyhow::Result<()> {
    let tenants: Tenants = control.ask(&Request::Tenants)?;
    let count = tenants.get(tenant).map_or(0, |(_, grants)| grants.len());
    ensure!(
        count <= 1,
        "tenant {tenant} has {count} credentials, and --grace 0s ends only one; name it with \
         --credential, and retire any other that may have leaked; `kvdock tenant list` shows them"
    );
    Ok(())
}

/// The token is on disk before any node knows it, so that none is ever made and lost.
fn with_new_token(
    control: &Control,
    tenant: &str,
    new: &NewToken,
    change: impl FnOnce([u8; 32]) -> TenantChange,
) -> anyhow::Result<Output> {
    let mut nonce = [0; 32];
    getrandom::fill(&mut nonce).map_err(no_randomness)?;
    let nonce = new.resume.unwrap_or(nonce);
    let token = control.options.token.derive(tenant, &nonce)?;
    secret_file::create(&new.output, &token.to_file_contents())?;
    let behind = apply(control, tenant, change(nonce)).map_err(|error| {
        let is_unmade = error
            .downcast_ref::<Declined>()
            .is_some_and(|why| !why.to_string().contains(kvdock_fleet::admin::MAYBE_MADE));
        if is_unmade && new.resume.is_none() {
            let _ = std::fs::remove_file(&new.output);
            return error;
        }
        anyhow!(
            "{error:#}; to finish the change, run this again with --resume {}",
            hex::encode(nonce)
        )
    })?;
    let sentence = format!(
        "tenant {tenant} has credential {}, in {:?}{}",
        token.id(),
        new.output,
        who_is_behind(&behind)
    );
    let fields = [
        ("tenant", Value::Text(tenant.into())),
        ("credential", Value::Text(token.id().to_string())),
        ("token_file", Value::Text(new.output.to_string_lossy().into())),
        ("behind", Value::List(behind)),
    ];
    Ok(Output::table(fields).with_sentence(sentence))
}

/// Gives the nodes that will apply it later. Without etcd none would, so there each is an error.
fn apply(control: &Control, tenant: &str, change: TenantChange) -> anyhow::Result<Vec<String>> {
    let is_retirement = matches!(change, TenantChange::Retire { .. });
    let is_purge = matches!(change, TenantChange::Purge { .. });
    let request = Request::ChangeTenant { tenant: tenant.into(), change };
    let is_one = control.status.source == Source::Alone && control.options.seeds().len() == 1;
    if is_one || control.status.source == Source::Etcd {
        return Ok(control.ask::<Changed>(&request)?.behind);
    }
    let mut answers = control.ask_each::<Changed>(&request);
    // A retirement that some nodes missed is repeated, and the others no longer know what it names.
    if is_retirement && answers.iter().any(|(_, answer)| answer.is_ok()) {
        answers
            .retain(|(_, answer)| !answer.as_ref().is_err_and(|e| e.to_string().contains(UNKNOWN)));
    }
    // Under a later table, a node that it had not reached could have moved blocks to one that it had.
    let mut epochs = answers.iter().filter_map(|(_, answer)| Some(answer.as_ref().ok()?.epoch));
    anyhow::ensure!(
        !is_purge || epochs.all(|epoch| epoch == control.status.table.epoch),
        "the nodes do not all have the same route table, so repeat the purge once they do"
    );
    let asked = answers.len();
    let (names, mut errors): (Vec<_>, Vec<_>) =
        answers.into_iter().filter_map(|(name, answer)| Some((name, answer.err()?))).unzip();
    match errors.first() {
        None => Ok(Vec::new()),
        Some(_) if names.len() == asked && errors.iter().all(anyhow::Error::is::<Declined>) => {
            Err(errors.remove(0))
        }
        Some(first) => Err(anyhow!("{first:#}")).context(format!(
            "the change was not made on {}, so repeat it once that is mended; the first cause is",
            names.join(", ").escape_debug()
        )),
    }
}

fn list(tenants: &Tenants) -> Output {
    let limits = |(name, (limits, _)): (&String, &(Limits, _))| -> Row {
        let bytes = |limit: Option<u64>| Value::or_unknown(limit.map(Value::Bytes));
        vec![
            ("tenant", Value::Text(name.clone())),
            ("guaranteed_bytes", bytes(limits.guaranteed)),
            ("cap_bytes", bytes(limits.cap)),
            ("rate_bytes_per_s", bytes(limits.bytes_per_s)),
            ("connections", Value::or_unknown(limits.connections.map(Value::Count))),
            ("in_flight_bytes", bytes(limits.bytes_in_flight)),
            ("max_age_s", Value::or_unknown(limits.max_age.map(Value::Count))),
        ]
    };
    let credential = |tenant: &str, id: &str, grant: &Grant| -> Row {
        let time = |seconds: u64| {
            humantime::format_rfc3339_seconds(
                SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(LATEST)),
            )
        };
        vec![
            ("tenant", Value::Text(tenant.into())),
            ("credential", Value::Text(id.into())),
            ("rights", Value::List(grant.rights.iter().map(|right| right.name().into()).collect())),
            ("models", Value::List(grant.models.clone())),
            (
                "expires",
                Value::or_unknown(
                    grant.expires.map(|seconds| Value::Text(time(seconds).to_string())),
                ),
            ),
        ]
    };
    let credentials = tenants.iter().flat_map(|(tenant, (_, grants))| {
        grants.iter().map(move |(id, grant)| credential(tenant, id, grant))
    });
    Output::table([
        ("tenants", Value::Rows(tenants.iter().map(limits).collect())),
        ("credentials", Value::Rows(credentials.collect())),
    ])
}

fn from_now(span: Duration) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.saturating_add(span).as_secs().min(LATEST)
}

fn no_randomness(error: getrandom::Error) -> anyhow::Error {
    anyhow!("no random bytes: {error}")
}
