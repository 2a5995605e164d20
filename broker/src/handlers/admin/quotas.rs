//! DescribeClientQuotas and AlterClientQuotas.

use std::collections::BTreeSet;

use evenkeel_metadata::access::{
    Access, Operation, Party, QuotaChange, QuotaEntity, Resource, Traffic,
};
use evenkeel_metadata::{ApiError, Request};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_client_quotas_request::{EntryData, OpData};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, alter_client_quotas_response as altered,
    describe_client_quotas_response as described,
};

use super::{
    DEFAULT_TIMEOUT, Forwarder, Outcome, code, distinct, invalid_request, message, permit,
    state_that, text,
};
use crate::call::Call;

const USER: &str = "user";
const CLIENT_ID: &str = "client-id";
/// Kafka limits the rate of new connections by this. Nothing can be set for it here.
const IP: &str = "ip";

const MATCH_NAME: i8 = 0;
const MATCH_DEFAULT: i8 = 1;
const MATCH_ANY: i8 = 2;
const MAX_NAME_BYTES: usize = 1024;

pub async fn describe(
    call: Call,
    request: DescribeClientQuotasRequest,
) -> DescribeClientQuotasResponse {
    let checked = permit(&call, Operation::DescribeConfigs, Resource::Cluster)
        .and_then(|()| check_filter(&request.components));
    let state = state_that(&call, |_| checked.is_err()).await;
    DescribeClientQuotasResponse::default()
        .with_error_code(code(&checked))
        .with_error_message(message(&checked))
        .with_entries(checked.ok().map(|()| entries(state.access(), &request)))
}

fn check_filter(components: &[ComponentData]) -> Outcome {
    let mut seen = BTreeSet::new();
    for ComponentData { entity_type, match_type, _match: name, .. } in components {
        if entity_type.is_empty() || !seen.insert(entity_type.as_str()) {
            return Err(invalid_request("A filter names each type of entity at most once."));
        } else if ![USER, CLIENT_ID, IP].contains(&entity_type.as_str()) {
            let message = format!("There is no entity type {entity_type}.");
            return Err(ApiError::new(ResponseError::UnsupportedVersion, message));
        } else if !matches!(
            (*match_type, name),
            (MATCH_NAME, Some(_)) | (MATCH_DEFAULT | MATCH_ANY, None)
        ) {
            return Err(invalid_request("A filter gives a name, or asks for the default or any."));
        }
    }
    if seen.contains(IP) && seen.len() > 1 {
        return Err(invalid_request("A filter for addresses can name no user or client id."));
    }
    Ok(())
}

fn entries(access: &Access, request: &DescribeClientQuotasRequest) -> Vec<described::EntryData> {
    let is_picked = |entity: &QuotaEntity| {
        let parties =
            [(USER, &entity.user), (CLIENT_ID, &entity.client_id), (IP, &Party::Unstated)];
        parties.into_iter().all(|(kind, party)| {
            match (request.components.iter().find(|it| &*it.entity_type == kind), party) {
                (None, _) => !request.strict || *party == Party::Unstated,
                (Some(_), Party::Unstated) => false,
                (Some(wanted), Party::Default) => wanted.match_type != MATCH_NAME,
                (Some(wanted), Party::Named(name)) => {
                    wanted.match_type == MATCH_ANY || wanted._match.as_deref() == Some(name)
                }
            }
        })
    };
    let picked: Vec<_> = access.quotas().filter(|(entity, ..)| is_picked(entity)).collect();
    let entries = picked.chunk_by(|a, b| a.0 == b.0).map(|quotas| {
        let QuotaEntity { user, client_id } = quotas[0].0;
        let parts =
            [(USER, user), (CLIENT_ID, client_id)].into_iter().filter_map(|(kind, party)| {
                let name = match party {
                    Party::Unstated => return None,
                    Party::Default => None,
                    Party::Named(name) => Some(text(name)),
                };
                Some(
                    described::EntityData::default()
                        .with_entity_type(kind.into())
                        .with_entity_name(name),
                )
            });
        let values = quotas.iter().map(|&(_, traffic, rate)| {
            described::ValueData::default().with_key(traffic.key().into()).with_value(rate as f64)
        });
        described::EntryData::default().with_entity(parts.collect()).with_values(values.collect())
    });
    entries.collect()
}

pub async fn alter(call: Call, request: AlterClientQuotasRequest) -> AlterClientQuotasResponse {
    let permitted = permit(&call, Operation::AlterConfigs, Resource::Cluster);
    let asked = distinct(request.entries, |entry| {
        let parts = entry.entity.iter().map(|it| (it.entity_type.clone(), it.entity_name.clone()));
        parts.collect::<BTreeSet<_>>()
    });
    let changes = asked.iter().map(|(entry, repeated)| {
        permitted.clone()?;
        if *repeated {
            return Err(invalid_request("The request names this entity more than once."));
        }
        Ok(QuotaChange { entity: entity(entry)?, rates: rates(&entry.ops)? })
    });
    let (changes, validate_only) = (changes.collect(), request.validate_only);
    let outcomes = Forwarder::within(&call, DEFAULT_TIMEOUT)
        .ask_checked(changes, |changes| Request::AlterQuotas { changes, validate_only })
        .await;
    let entries = asked.into_iter().zip(outcomes).map(|((entry, _), outcome)| {
        let parts = entry.entity.into_iter().map(|it| {
            altered::EntityData::default()
                .with_entity_type(it.entity_type)
                .with_entity_name(it.entity_name)
        });
        altered::EntryData::default()
            .with_entity(parts.collect())
            .with_error_code(code(&outcome))
            .with_error_message(message(&outcome))
    });
    AlterClientQuotasResponse::default().with_entries(entries.collect())
}

fn entity(entry: &EntryData) -> Outcome<QuotaEntity> {
    let mut entity = QuotaEntity::default();
    for part in &entry.entity {
        let party = match part.entity_type.as_str() {
            USER => &mut entity.user,
            CLIENT_ID => &mut entity.client_id,
            other => {
                let message =
                    format!("Quotas are for a {USER} or a {CLIENT_ID}, not for {other:?}.");
                return Err(invalid_request(message));
            }
        };
        let name = part.entity_name.as_deref();
        if *party != Party::Unstated {
            return Err(invalid_request("An entity has at most one user and one client id."));
        } else if name.is_some_and(|name| !(1..=MAX_NAME_BYTES).contains(&name.len())) {
            return Err(invalid_request(format!("A name has 1 to {MAX_NAME_BYTES} bytes.")));
        }
        *party = name.map_or(Party::Default, |name| Party::Named(name.to_owned()));
    }
    let is_empty = entry.entity.is_empty();
    if is_empty { Err(invalid_request("A quota needs a user or a client id.")) } else { Ok(entity) }
}

fn rates(operations: &[OpData]) -> Outcome<Vec<(Traffic, Option<u64>)>> {
    let mut rates = Vec::new();
    for OpData { key, value, remove, .. } in operations {
        let Some(traffic) = Traffic::ALL.into_iter().find(|it| it.key() == key.as_str()) else {
            if *remove {
                continue;
            }
            let [produce, fetch] = Traffic::ALL.map(Traffic::key);
            return Err(invalid_request(format!(
                "The quotas are {produce} and {fetch}, not {key}."
            )));
        };
        let is_whole = (1.0..=i64::MAX as f64).contains(value) && value.fract() == 0.0;
        if rates.iter().any(|(earlier, _)| *earlier == traffic) {
            return Err(invalid_request(format!("The request names {key} more than once.")));
        } else if !remove && !is_whole {
            return Err(invalid_request(format!("{key} is a whole number above 0, not {value}.")));
        }
        rates.push((traffic, (!remove).then_some(*value as u64)));
    }
    Ok(rates)
}
