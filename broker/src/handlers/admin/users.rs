//! DescribeUserScramCredentials and AlterUserScramCredentials.

use evenkeel_metadata::access::{
    Access, Credential, CredentialChange, DecoyKey, Mechanism, Operation, Resource,
};
use evenkeel_metadata::{ApiError, Request};
use evenkeel_protocol::scram::{self, MAX_ITERATIONS, MIN_ITERATIONS};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};

use super::{
    DEFAULT_TIMEOUT, Forwarder, Outcome, code, distinct, message, permit, state_that, text,
};
use crate::access::{algorithm_of, is_built_in};
use crate::call::Call;

const MAX_NAME_BYTES: usize = 255;
const MAX_SALT_BYTES: usize = 256;

pub async fn describe(
    call: Call,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let permitted = permit(&call, Operation::Describe, Resource::Cluster);
    let state = state_that(&call, |_| permitted.is_err()).await;
    let mut asked = distinct(request.users.unwrap_or_default(), |user| user.name.clone())
        .into_iter()
        .map(|(user, repeated)| (user.name, repeated))
        .collect::<Vec<_>>();
    if asked.is_empty() && permitted.is_ok() {
        asked.extend(state.access().credentials().map(|(user, ..)| (text(user), false)));
        asked.dedup();
    }
    let results = asked.into_iter().map(|(user, repeated)| {
        let found =
            permitted.clone().and(once(repeated)).and_then(|()| infos(state.access(), &user));
        DescribeUserScramCredentialsResult::default()
            .with_user(user)
            .with_error_code(code(&found))
            .with_error_message(message(&found))
            .with_credential_infos(found.unwrap_or_default())
    });
    DescribeUserScramCredentialsResponse::default()
        .with_error_code(code(&permitted))
        .with_error_message(message(&permitted))
        .with_results(results.collect())
}

fn infos(access: &Access, user: &str) -> Outcome<Vec<CredentialInfo>> {
    let infos = Mechanism::ALL.into_iter().filter_map(|mechanism| {
        let iterations = access.credential(user, mechanism)?.iterations as i32;
        Some(CredentialInfo::default().with_mechanism(mechanism as i8).with_iterations(iterations))
    });
    Some(infos.collect::<Vec<_>>()).filter(|infos| !infos.is_empty()).ok_or_else(|| {
        ApiError::new(ResponseError::ResourceNotFound, format!("{user} has no credential."))
    })
}

pub async fn alter(
    call: Call,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let permitted = permit(&call, Operation::Alter, Resource::Cluster);
    let deletions = request.deletions.iter().map(|it| (it.name.clone(), it.mechanism, None));
    let upsertions = request.upsertions.iter().map(|it| (it.name.clone(), it.mechanism, Some(it)));
    let asked = distinct(deletions.chain(upsertions).collect(), |(user, ..)| user.clone());
    let changes = asked.iter().map(|((user, mechanism, new), repeated)| {
        permitted.clone().and(once(*repeated)).and_then(|()| change(user, *mechanism, *new))
    });
    let (changes, decoy_key) = (changes.collect(), DecoyKey(rand::random()));
    let outcomes = Forwarder::within(&call, DEFAULT_TIMEOUT)
        .ask_checked(changes, |changes| Request::AlterCredentials { changes, decoy_key })
        .await;
    let results = asked.into_iter().zip(outcomes).map(|(((user, ..), _), outcome)| {
        AlterUserScramCredentialsResult::default()
            .with_user(user)
            .with_error_code(code(&outcome))
            .with_error_message(message(&outcome))
    });
    AlterUserScramCredentialsResponse::default().with_results(results.collect())
}

fn change(
    user: &str,
    mechanism: i8,
    new: Option<&ScramCredentialUpsertion>,
) -> Outcome<CredentialChange> {
    if !(1..=MAX_NAME_BYTES).contains(&user.len()) {
        return Err(unacceptable(format!("A user's name has 1 to {MAX_NAME_BYTES} bytes.")));
    } else if is_built_in(user) {
        return Err(unacceptable(format!("{user} is built in: its password is in a file.")));
    }
    let mechanism = Mechanism::from_code(mechanism).ok_or_else(|| {
        let message = format!("There is no SCRAM mechanism {mechanism}.");
        ApiError::new(ResponseError::UnsupportedSaslMechanism, message)
    })?;
    let credential = new.map(|new| credential(mechanism, new)).transpose()?;
    Ok(CredentialChange { user: user.to_owned(), mechanism, credential })
}

/// The salted password is as good as the password, so it goes no further than this broker.
fn credential(mechanism: Mechanism, new: &ScramCredentialUpsertion) -> Outcome<Credential> {
    let iterations = new.iterations.max(0) as u32;
    if !(MIN_ITERATIONS..=MAX_ITERATIONS).contains(&iterations) {
        let range = format!("{MIN_ITERATIONS} to {MAX_ITERATIONS}");
        return Err(unacceptable(format!("Iterations must be {range}, not {}.", new.iterations)));
    } else if !(1..=MAX_SALT_BYTES).contains(&new.salt.len()) {
        return Err(unacceptable(format!("A salt has 1 to {MAX_SALT_BYTES} bytes.")));
    } else if new.salted_password.is_empty() {
        return Err(unacceptable("The salted password is empty.".into()));
    }
    let scram::Credential { salt, iterations, stored_key, server_key } =
        scram::Credential::from_salted_password(
            algorithm_of(mechanism),
            &new.salted_password,
            &new.salt,
            iterations,
        );
    Ok(Credential { salt, iterations, stored_key, server_key })
}

fn unacceptable(message: String) -> ApiError {
    ApiError::new(ResponseError::UnacceptableCredential, message)
}

fn once(repeated: bool) -> Outcome {
    let message = "The request names this user more than once; send one for each mechanism.";
    if repeated { Err(ApiError::new(ResponseError::DuplicateResource, message)) } else { Ok(()) }
}
