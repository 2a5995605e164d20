//! The byte rates of single users.

use std::collections::BTreeMap;

use kafka_protocol::messages::{
    AlterClientQuotasRequest, DescribeClientQuotasRequest,
    alter_client_quotas_request::{EntityData, EntryData, OpData},
    describe_client_quotas_request::ComponentData,
};

use crate::{Admin, Error, configs::text, error::check};

const USER: &str = "user";
const PRODUCE: &str = "producer_byte_rate";
const CONSUME: &str = "consumer_byte_rate";
const ANY_NAME: i8 = 2;

/// A user's quotas, in bytes a second on each broker.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UserQuotas {
    /// `producer_byte_rate`.
    pub produce: Option<f64>,
    /// `consumer_byte_rate`.
    pub consume: Option<f64>,
}

impl Admin {
    /// Those that are set for a user alone, whatever its client id.
    pub async fn user_quotas(&self) -> Result<BTreeMap<String, UserQuotas>, Error> {
        let users = ComponentData::default().with_entity_type(text(USER)).with_match_type(ANY_NAME);
        let request = DescribeClientQuotasRequest::default().with_strict(true);
        let request = request.with_components(vec![users.with_match(None)]);
        let response = self.pool.ask_controller(&request).await?;
        check(response.error_code, response.error_message.as_ref())?;
        let quotas = response.entries.iter().flatten().filter_map(|entry| {
            let rate = |key| entry.values.iter().find(|it| &*it.key == key).map(|it| it.value);
            let user = entry.entity.first()?.entity_name.as_ref()?.to_string();
            Some((user, UserQuotas { produce: rate(PRODUCE), consume: rate(CONSUME) }))
        });
        Ok(quotas.collect())
    }

    /// Sets both of a user's quotas. `None` removes one.
    pub async fn set_user_quotas(&self, user: &str, quotas: UserQuotas) -> Result<(), Error> {
        let entity =
            EntityData::default().with_entity_type(text(USER)).with_entity_name(Some(text(user)));
        let changes = [(PRODUCE, quotas.produce), (CONSUME, quotas.consume)].map(|(key, rate)| {
            let change = OpData::default().with_key(text(key)).with_remove(rate.is_none());
            change.with_value(rate.unwrap_or_default())
        });
        let entry = EntryData::default().with_entity(vec![entity]).with_ops(changes.into());
        let request = AlterClientQuotasRequest::default().with_entries(vec![entry]);
        let response = self.pool.ask_controller(&request).await?;
        let result = response.entries.first().ok_or(Error::Incomplete)?;
        check(result.error_code, result.error_message.as_ref())
    }
}
