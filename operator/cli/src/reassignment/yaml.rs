//! YAML, read into the same nodes as JSON.

use std::{fmt, iter, panic, thread};

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::granit_parser::ErrorKind;
use serde_saphyr::{
    DefaultMessageFormatter, DuplicateKeyPolicy, Error, Location, MergeKeyPolicy, MessageFormatter,
    NonFiniteFloatPolicy, Options, Spanned,
};

use super::node::{self, Node, Value};
use super::{MAX_DEPTH, Position, Refusal, text};

/// YAML takes far more time and memory to read than JSON does.
const MAX_BYTES: usize = 32 << 20;
/// Counts the values that aliases repeat, too.
const MAX_NODES: usize = node::MAX_NODES / 4;
/// The parser recurses, and in a debug build takes 3 MiB of stack to reach [`MAX_DEPTH`].
const STACK_BYTES: usize = 32 << 20;

/// The documents that aren't empty. Prose is refused with `if_prose`.
pub(super) fn parse<'a>(text: &'a str, if_prose: &str) -> Result<Vec<Node<'a>>, Refusal> {
    if text.len() > MAX_BYTES {
        return Err(Position::START.refuse("it is not JSON, and YAML is read only up to 32MiB"));
    }
    let documents = read(text);
    let is_collection = |node: &Node| matches!(node.value, Value::List(_) | Value::Map(_));
    let is_yaml =
        documents.as_ref().is_ok_and(|all| all.iter().all(|n| is_collection(n) || n.is_null()));
    if let Some(json) = text.find("\n{").filter(|_| !is_yaml && !text.contains("---")) {
        let line = text::position(text, json + 1).line;
        return Err(
            Position::START.refuse(format!("remove the text before the JSON on line {line}"))
        );
    }
    let mut documents = documents?;
    documents.retain(|node| !node.is_null());
    match documents.iter().find(|node| !is_collection(node)) {
        Some(prose) => Err(text::position(text, prose.at).refuse(if_prose)),
        None => Ok(documents),
    }
}

fn read(text: &str) -> Result<Vec<Node<'_>>, Refusal> {
    let parse = || {
        serde_saphyr::from_multiple_with_options(text, options(text.len())).map_err(|error| {
            let position =
                |at: Location| Position { line: at.line() as usize, column: at.column() as usize };
            error.location().map_or(Position::START, position).refuse(cause(&error))
        })
    };
    thread::scope(|scope| {
        let parser = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, parse);
        let parser = parser.map_err(|error| {
            Position::START.refuse(format!("can't start a thread to read it: {error}"))
        })?;
        parser.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

fn options(input_bytes: usize) -> Options {
    // In proportion to the input, so that a few lines of nested aliases are refused at once.
    let replayed_events = (32 * input_bytes).min(2 * MAX_NODES);
    serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            flow_nesting_limit: MAX_DEPTH,
            max_total_scalar_bytes: 2 * MAX_BYTES,
            max_nodes: MAX_NODES,
            max_aliases: MAX_NODES,
            max_anchors: MAX_NODES,
            max_documents: MAX_NODES,
            max_recorded_anchor_events: MAX_NODES,
            max_events: 4 * MAX_NODES,
            // One anchored list of replicas may serve every partition.
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: replayed_events },
        // `no`, `010` and `1_000` may be topics, and must not pass for broker ids.
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        underscored_numbers_as_strings: true,
        // What these would refuse or resolve is judged by `document`, as it is in JSON.
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        merge_keys: MergeKeyPolicy::AsOrdinary,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        reject_unsupported_tags: true,
        emit_comments: false,
        with_snippet: false,
    }
}

fn cause(error: &Error) -> String {
    let message = DefaultMessageFormatter.format_message(error);
    let too_deep = || format!("it is nested deeper than {MAX_DEPTH} levels");
    match error {
        Error::AliasError { error, .. } => cause(error),
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. }
        | Error::RecursiveReferencesRequireWeakTypes { .. } => too_deep(),
        _ if message == ErrorKind::RecursionLimitExceeded.to_string() => too_deep(),
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => {
            "invalid YAML: it has too many values to be read at once; split it".into()
        }
        _ => format!("invalid YAML: {}", message.replace(char::is_control, " ")),
    }
}

impl<'de> Deserialize<'de> for Node<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, defined, .. } = Spanned::deserialize(deserializer)?;
        Ok(Self { at: defined.span().byte_offset().unwrap_or(0) as usize, value })
    }
}

impl<'de> Deserialize<'de> for Value<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

fn literal<'a, E>(word: impl fmt::Debug) -> Result<Value<'a>, E> {
    Ok(Value::Literal(format!("{word:?}").into()))
}

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a plain value, a list or a map")
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self::Value, E> {
        literal(value)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Self::Value, E> {
        literal(value)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Self::Value, E> {
        literal(value)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Self::Value, E> {
        literal(value)
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok(Value::Literal("null".into()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Value::Text(text.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        iter::from_fn(|| access.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        iter::from_fn(|| access.next_entry().transpose()).collect::<Result<_, _>>().map(Value::Map)
    }
}
