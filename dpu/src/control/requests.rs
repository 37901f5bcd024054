//! Who may ask what of the control plane, and the answers.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use kvdock_fleet::admin::{Answer, Fate, Identity, Request, Status, Tenants, UNKNOWN};
use kvdock_fleet::{DEFAULT_TENANT, FleetState, Grant, Reports, Right, TenantChange};
use kvdock_proto::{BlockKey, CacheIdentity, Token, size};
use serde_json::{Value, json};

use super::changes::change_state;
use super::plane::Plane;
use super::tenants::{guaranteed_in_all, tenant_id};
use super::{by_model, erasures, moves, peers};
use crate::common::caller::Caller;
use crate::common::{random, wall_time};

const SELF_SERVICE_GAP: Duration = Duration::from_secs(1);
/// The longest request or answer that the audit log takes, unless it is an operator's.
const MAX_LOGGED_LEN: usize = 1024;

/// An [`Answer`], as JSON. Changes and denials go to the audit log.
pub(super) async fn answer(
    plane: &Plane,
    caller: &Caller,
    token: &Token,
    request: &[u8],
) -> Vec<u8> {
    let answer: Answer<Value> = match serde_json::from_slice::<Request>(request) {
        Err(_) => Err("the node does not know this request; upgrade it".into()),
        Ok(request) => match authorize(&plane.state(), token, &request) {
            Err(why) => {
                plane.audit.borrow_mut().refusal(
                    caller,
                    json!({"cause": "denied", "request": brief(describe(&request))}),
                );
                Err(why.to_string())
            }
            Ok(grant) => {
                let logged =
                    if is_operator(token, &grant) { std::convert::identity } else { brief };
                let answer =
                    run(plane, token, grant, &request).await.map_err(|error| format!("{error:#}"));
                if matches!(request, Request::ChangeTable(_) | Request::ChangeTenant { .. }) {
                    plane.audit.borrow_mut().record(
                        "admin",
                        Some(caller),
                        json!({"request": logged(describe(&request)), "answer": logged(json!(answer))}),
                    );
                }
                answer
            }
        },
    };
    json!(answer).to_string().into()
}

fn describe(request: &Request) -> Value {
    fn redact(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                // The nonce and the asker's token together give the new token.
                fields.shift_remove("nonce");
                fields.values_mut().for_each(redact);
            }
            Value::String(text) if text.to_ascii_lowercase().contains("kvdock1:") => {
                *text = "(a token)".into()
            }
            Value::Array(values) => values.iter_mut().for_each(redact),
            _ => {}
        }
    }
    let mut described = match request {
        Request::Fate { .. } => json!("fate"),
        Request::Holds { .. } => json!("holds"),
        _ => json!(request),
    };
    redact(&mut described);
    described
}

/// Leaves out a long value, so that no tenant can push the other lines out of the log.
fn brief(value: Value) -> Value {
    if value.to_string().len() <= MAX_LOGGED_LEN { value } else { json!("(too long)") }
}

pub(super) fn is_operator(token: &Token, grant: &Grant) -> bool {
    token.tenant() == DEFAULT_TENANT && grant.rights.contains(&Right::Admin)
}

fn authorize(state: &FleetState, token: &Token, request: &Request) -> anyhow::Result<Grant> {
    let grant = &state
        .credential(token, wall_time())
        .context("the token was retired; get the tenant's current one")?
        .grant;
    match request {
        Request::Status
        | Request::Tenants
        | Request::Usage
        | Request::ByModel
        | Request::Erasing(_) => {}
        Request::Identities | Request::Fate { .. } => {
            ensure!(grant.rights.contains(&Right::Read), "the token has no right to read")
        }
        Request::Models { tenant } if tenant == token.tenant() => {}
        // A node whose token was rotated a moment ago must still be able to learn of that.
        Request::Peer { run: None, .. } if token.tenant() == DEFAULT_TENANT => {}
        Request::ChangeTenant { tenant, change }
            if tenant == token.tenant() && change.is_self_service() =>
        {
            ensure!(
                grant.rights.contains(&Right::Admin),
                "that needs a token with the admin right"
            );
            if let TenantChange::Purge { model, ids, .. } = change {
                let is_own =
                    grant.has_model(model.as_ref()) && ids.iter().all(|id| grant.has_weights(id));
                ensure!(
                    is_operator(token, grant) || is_own,
                    "the token can purge only its own models; name one with --model"
                );
            }
        }
        Request::ChangeTable(_)
        | Request::ChangeTenant { .. }
        | Request::Models { .. }
        | Request::Curve
        | Request::IdentitiesOf { .. }
        | Request::Holds { .. }
        | Request::Peer { .. } => {
            ensure!(
                is_operator(token, grant),
                "that needs a token of tenant {DEFAULT_TENANT} with the admin right"
            );
        }
    }
    Ok(grant.clone())
}

async fn run(
    plane: &Plane,
    token: &Token,
    grant: Grant,
    request: &Request,
) -> anyhow::Result<Value> {
    let (state, own, sees_all) =
        (plane.state(), token.tenant().to_owned(), is_operator(token, &grant));
    let visible = state.tenants.iter().filter(|(name, _)| sees_all || *name == token.tenant());
    Ok(match request {
        Request::Status if sees_all => {
            json!(Status { handover: moves::handover(plane).await, ..plane.status() })
        }
        Request::Status => json!(plane.status()),
        Request::Erasing(mark) => {
            let may_erase =
                [Right::Invalidate, Right::Admin].map(|one| grant.rights.contains(&one));
            if mark.is_none() && may_erase.contains(&true) {
                erasures::sweep_expired(plane).await;
            }
            json!(erasures::progress(plane, mark.clone()).await?)
        }
        Request::Models { tenant } => {
            let mut models = plane.models.borrow().of(tenant);
            models.retain(|weights, _| sees_all || grant.has_weights(weights));
            json!(models)
        }
        Request::Peer { node, run } => json!(peers::answer(plane, node, run.as_ref()).await?),
        Request::Usage => {
            json!(plane.shards.usage(visible.map(|(name, _)| name.clone()).collect()).await)
        }
        Request::ByModel => {
            json!(by_model::collect(plane, visible.map(|(name, _)| name.clone()).collect()).await)
        }
        Request::Curve => json!(plane.shards.curve()),
        Request::Tenants => {
            let listed = visible.map(|(name, tenant)| {
                let live = tenant.credentials.iter().filter(|own| own.is_live(wall_time()));
                (
                    name.clone(),
                    (
                        tenant.limits,
                        live.map(|own| (own.token.id().to_string(), own.grant.clone())).collect(),
                    ),
                )
            });
            json!(listed.collect::<Tenants>())
        }
        Request::Identities | Request::IdentitiesOf { .. } => {
            let own =
                if let Request::IdentitiesOf { tenant } = request { tenant.clone() } else { own };
            ensure!(state.tenants.contains_key(&own), "there is no tenant {own:?}; {UNKNOWN}");
            let found = plane.shards.ask(move |worker| -> Vec<_> {
                let shard = worker.server.shard();
                let all =
                    tenant_id(shard, &own).into_iter().flat_map(|tenant| shard.identities(tenant));
                all.filter(|identity| grant.has_weights(&identity.weights)).cloned().collect()
            });
            let mut found: Vec<_> = found.await.into_iter().flatten().collect();
            found.sort_by_cached_key(CacheIdentity::digest);
            found.dedup();
            json!(found.into_iter().map(Identity).collect::<Vec<_>>())
        }
        Request::Fate { identity: Identity(identity), key } => {
            ensure!(
                (identity.tenant == own || sees_all) && grant.has_weights(&identity.weights),
                "the token has no right to this model"
            );
            let (identity, key) = (identity.clone(), BlockKey(*key));
            let fates = plane.shards.ask(move |worker| {
                let shard = worker.server.shard();
                Some(shard.fate(tenant_id(shard, &identity.tenant)?, &identity, &key))
            });
            json!(match fates.await {
                fates if fates.contains(&Some(kvdock_core::Fate::Present)) => Fate::Present,
                fates if fates.contains(&Some(kvdock_core::Fate::Evicted)) => Fate::Evicted,
                _ => Fate::Unknown,
            })
        }
        Request::Holds { identity: Identity(identity), keys } => {
            let mut held = vec![false; keys.len()];
            let (identity, keys) = (identity.clone(), keys.clone());
            let found = plane.shards.ask(move |worker| -> Vec<usize> {
                let shard = worker.server.shard();
                let Some(tenant) = tenant_id(shard, &identity.tenant) else { return Vec::new() };
                let has = |key| {
                    shard.fate(tenant, &identity, &BlockKey(key)) == kvdock_core::Fate::Present
                };
                (0..keys.len()).filter(|&at| has(keys[at])).collect()
            });
            found.await.into_iter().flatten().for_each(|at| held[at] = true);
            json!(held)
        }
        Request::ChangeTable(change) => {
            ensure!(
                plane.etcd.is_some(),
                "this command needs a fleet on etcd; with --routes, edit that file and raise its epoch"
            );
            let salt = random()?;
            json!(
                change_state(plane, |state, reports| {
                    authorize(state, token, request)?;
                    Ok(state.change_table(change, reports, salt)?)
                })
                .await?
            )
        }
        Request::ChangeTenant { tenant, change } => {
            if !sees_all {
                wait_for_turn(plane, tenant).await;
            }
            let mut change = change.clone();
            if let TenantChange::Purge { salt, .. } = &mut change {
                *salt = random()?;
            }
            let change = |state: &mut FleetState, reports: &Reports| {
                let has_age = matches!(&change, TenantChange::Set { limits } | TenantChange::Add { limits, .. } if limits.max_age > Some(0));
                ensure!(
                    !has_age || plane.etcd.is_none() || state.can_keep_runs(reports),
                    "a node runs an earlier release, which knows no maximum age; upgrade it first"
                );
                // Another node may have retired the token a moment ago.
                let grant = authorize(state, token, request)?;
                change_tenant(plane, state, tenant, &change, (token, &grant))
            };
            json!(change_state(plane, change).await?)
        }
    })
}

/// Spaces out a tenant's changes to itself. Each costs every shard and etcd some work, and a line
/// of the audit log.
async fn wait_for_turn(plane: &Plane, tenant: &str) {
    let (now, turn);
    {
        let mut turns = plane.self_service_turns.borrow_mut();
        now = Instant::now();
        turns.retain(|_, next| *next > now);
        let next = turns.entry(tenant.into()).or_insert(now);
        turn = std::mem::replace(next, *next + SELF_SERVICE_GAP);
    }
    tokio::time::sleep(turn - now).await;
}

fn change_tenant(
    plane: &Plane,
    state: &mut FleetState,
    name: &str,
    change: &TenantChange,
    (asker, grant): (&Token, &Grant),
) -> anyhow::Result<()> {
    let is_listed =
        plane.etcd.is_none() && plane.config.tenants.iter().any(|tenant| tenant.name == name);
    match change {
        TenantChange::Retire { credential: None } if is_listed => {
            bail!("tenant {name} is in the node's config file; purge it, and take it out of that")
        }
        TenantChange::Set { limits } | TenantChange::Add { limits, .. }
            if is_listed && limits.guaranteed.or(limits.cap).is_some() =>
        {
            bail!(
                "the guarantee and the cap of tenant {name} are set in the node's config file; change them there"
            );
        }
        _ => {}
    }
    let before = guaranteed_in_all(state);
    state.change_tenant(name, change, asker, wall_time())?;
    if let (TenantChange::Rotate { nonce, .. }, false) = (change, is_operator(asker, grant)) {
        let new = state.credential(&asker.derive(name, nonce)?, wall_time());
        ensure!(
            new.is_none_or(|new| grant.covers(&new.grant)),
            "the new credential would have rights, models or time that this token lacks; ask an operator"
        );
    }
    let (promised, room) = (guaranteed_in_all(state), plane.shards.room.bytes);
    let [promised_text, room_text] = [promised, room].map(size::format);
    ensure!(
        promised <= room.max(before),
        "tenants would be guaranteed {promised_text} in all, but this node has {room_text} for blocks"
    );
    Ok(())
}
