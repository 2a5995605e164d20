//! What a JSON or YAML document means: a reassignment, one entry of one, or a PartitionPlan.

use evenkeel_crds::{ANY_LOG_DIR, MAX_PATH, PlanBalance, PlanMode, TopicSpec, plain_path};

use super::Refusal;
use super::names::{self, is_named};
use super::node::{Node, Value};
use super::placements::{Collector, MAX_REPLICAS, NO_OBSERVERS, Word, check_topic_name};
use super::typed::typed;

pub(super) fn read(document: &Node, found: &mut Collector) -> Result<(), Refusal> {
    if matches!(document.value, Value::List(_)) {
        found.note("read a bare list as the list of partitions");
        return entries(document, found);
    }
    let fields = Fields::of(document, "a reassignment", found)?;
    if fields.get("kind").is_some() {
        return resource(&fields, found);
    }
    if let Some(version) = fields.get("version")
        && let word = number(version, "the version", found)?
        && found.number(word, "the version")? != 1
    {
        let cause = format!("version {} is unknown; only version 1 exists", version.describe());
        return Err(found.refuse(version.at, cause));
    }
    let refusal = if fields.get("brokers").is_some() && fields.get("partitions").is_some() {
        "this is a snapshot of a cluster; pass it to `kubectl evenkeel plan --snapshot`"
    } else if let Some(partitions) = fields.get("partitions") {
        if fields.get("version").is_none() {
            found.note("it has no version; read it as version 1");
        }
        fields.ignore_all_but(&["version", "partitions"], found)?;
        return entries(partitions, found);
    } else if fields.get("topic").is_some() {
        found.note("read a lone entry as a list of one partition");
        return entry(document, found);
    } else if fields.get("topics").is_some() {
        "this lists topics without placements, as for --topics-to-move-json-file; to have \
         placements computed, run `kubectl evenkeel plan --topics NAME,...`"
    } else {
        "this has no `partitions` field, so it is no reassignment"
    };
    Err(found.refuse(document.at, refusal))
}

fn entries(node: &Node, found: &mut Collector) -> Result<(), Refusal> {
    list(node, "`partitions`", found)?.iter().try_for_each(|item| entry(item, found))
}

fn entry(node: &Node, found: &mut Collector) -> Result<(), Refusal> {
    let fields = Fields::of(node, "a partition's entry", found)?;
    let topic = fields.required("topic", found)?;
    let Some(text) = topic.text() else {
        let cause = format!("a topic must be a name in quotes, not {}", topic.describe());
        return Err(found.refuse(topic.at, cause));
    };
    let partition = number(fields.required("partition", found)?, "a partition", found)?;
    let replicas = list(fields.required("replicas", found)?, "`replicas`", found)?;
    let replicas =
        replicas.iter().take(MAX_REPLICAS + 1).map(|id| number(id, "a broker id", found));
    let replicas = replicas.collect::<Result<Vec<_>, _>>()?;
    let dirs = fields.get("log_dirs").map(|dirs| log_dirs(dirs, replicas.len(), found));
    let dirs = dirs.transpose()?.unwrap_or_default();
    found.add(node.at, Word { at: topic.at, text }, partition, &replicas, dirs)?;

    if let Some(observers) = fields.get("observers")
        && !list(observers, "`observers`", found)?.is_empty()
    {
        return Err(found.refuse(observers.at, NO_OBSERVERS));
    }
    fields.ignore_all_but(
        &["version", "topic", "partition", "replicas", "log_dirs", "observers"],
        found,
    )
}

/// Empty if all are "any".
fn log_dirs(node: &Node, replicas: usize, found: &mut Collector) -> Result<Vec<String>, Refusal> {
    let path = |dir: &Node| {
        let text = dir.text().unwrap_or_default().trim();
        found.input.check(dir.at, text)?;
        // Kafka runs on Windows too.
        let is_absolute = text.starts_with(['/', '\\']) || text.get(1..2) == Some(":");
        if text.eq_ignore_ascii_case(ANY_LOG_DIR) {
            Ok(ANY_LOG_DIR.to_owned())
        } else if is_absolute && text.len() <= MAX_PATH && !text.contains(char::is_control) {
            Ok(plain_path(text).to_owned())
        } else {
            let cause =
                format!("a log directory is an absolute path, or \"any\", not {}", dir.describe());
            Err(found.refuse(dir.at, cause))
        }
    };
    let dirs = list(node, "`log_dirs`", found)?.iter().map(path).collect::<Result<Vec<_>, _>>()?;
    let has_paths = dirs.iter().any(|dir| dir != ANY_LOG_DIR);
    if dirs.len() != replicas && has_paths {
        let cause = format!(
            "`log_dirs` lists {}, but `replicas` {replicas}; give each replica a path, or \"any\"",
            dirs.len()
        );
        return Err(found.refuse(node.at, cause));
    } else if dirs.len() != replicas && !dirs.is_empty() {
        found.note("ignored `log_dirs` of the wrong length, since all of them are \"any\"");
    }
    Ok(if has_paths { dirs } else { Vec::new() })
}

/// Refuses the files that are most often given in place of a snapshot.
pub(super) fn expect_snapshot(document: &Node, found: &Collector) -> Result<(), Refusal> {
    let fields = Fields::of(document, "a snapshot", found)?;
    if fields.get("kind").is_some()
        || (fields.get("version").is_some() && fields.get("brokers").is_none())
    {
        let cause = "this is a plan or a reassignment, with no brokers or sizes; `kubectl evenkeel snapshot` prints a snapshot";
        return Err(found.refuse(document.at, cause));
    }
    Ok(())
}

/// A Kubernetes object. Several plans add up, since long ones are printed in parts.
fn resource(fields: &Fields, found: &mut Collector) -> Result<(), Refusal> {
    let kind = fields.required("kind", found)?;
    match kind.text() {
        Some("PartitionPlan") => {}
        Some("List" | "PartitionPlanList") => {
            let items = list(fields.required("items", found)?, "`items`", found)?;
            return items.iter().try_for_each(|item| read(item, found));
        }
        _ => {
            return Err(found.refuse(
                kind.at,
                format!("expected a PartitionPlan, but this is a {}", kind.describe()),
            ));
        }
    }
    let spec = Fields::of(fields.required("spec", found)?, "`spec`", found)?;
    spec.refuse_all_but(&["cluster", "mode", "topics", "partitions", "balance"], found)?;
    let cluster: String = typed(spec.required("cluster", found)?, found)?;
    let mode = match spec.get("mode").map(|mode| typed(mode, found)).transpose()? {
        None | Some(PlanMode::Keep) => PlanMode::Once,
        Some(mode) => mode,
    };
    if !found.spec.cluster.is_empty() && (found.spec.cluster != cluster || found.spec.mode != mode)
    {
        return Err(found.refuse(
            spec.at,
            "this plan has another cluster or mode than the one before it; give them one at a time",
        ));
    }
    (found.spec.cluster, found.spec.mode) = (cluster, mode);

    for node in spec.get("topics").map_or(Ok(&[][..]), |node| list(node, "`topics`", found))? {
        let topic = topic(node, found)?;
        found.spec.topics.push(topic);
    }
    if let Some(node) = spec.get("balance") {
        found.spec.balance = Some(balance(node, found)?);
    }
    spec.get("partitions").map_or(Ok(()), |partitions| entries(partitions, found))
}

fn topic(node: &Node, found: &mut Collector) -> Result<TopicSpec, Refusal> {
    let topic: TopicSpec = typed(node, found)?;
    check_topic_name(&topic.name).map_err(|cause| found.refuse(node.at, cause))?;
    let problem = if found.spec.topics.len() >= 10_000 {
        "is one too many; a plan lists up to 10,000 topics"
    } else if found.spec.topics.iter().any(|earlier| earlier.name == topic.name) {
        "is listed twice"
    } else if topic.partitions.is_some_and(|count| !(1..=1_000_000).contains(&count)) {
        "must have from 1 to 1,000,000 partitions"
    } else if topic.replication_factor.is_some_and(|count| !(1..=32_767).contains(&count)) {
        "must have a replicationFactor from 1 to 32,767"
    } else {
        return Ok(topic);
    };
    Err(found.refuse(node.at, format!("topic {} {problem}", topic.name)))
}

fn balance(node: &Node, found: &mut Collector) -> Result<PlanBalance, Refusal> {
    let balance: PlanBalance = typed(node, found)?;
    if found.spec.balance.is_some() {
        return Err(found.refuse(node.at, "an earlier plan balances too; give them one at a time"));
    } else if !(1..=100).contains(&balance.tolerance_percent) {
        return Err(found.refuse(node.at, "tolerancePercent must be from 1 to 100"));
    }
    Ok(balance)
}

fn list<'n>(node: &'n Node, what: &str, found: &Collector) -> Result<&'n [Node<'n>], Refusal> {
    match &node.value {
        Value::List(items) => Ok(items),
        _ => Err(found.refuse(node.at, format!("{what} must be a list, not {}", node.describe()))),
    }
}

fn number<'n>(node: &'n Node, what: &str, found: &mut Collector) -> Result<Word<'n>, Refusal> {
    match &node.value {
        Value::Literal(text) => Ok(Word { at: node.at, text }),
        Value::Text(text) => {
            found.note("read quoted numbers as numbers");
            Ok(Word { at: node.at, text })
        }
        _ => {
            Err(found.refuse(node.at, format!("{what} must be a number, not {}", node.describe())))
        }
    }
}

/// An object's fields, each of which appears once.
struct Fields<'n> {
    at: usize,
    fields: &'n [(Node<'n>, Node<'n>)],
}

impl<'n> Fields<'n> {
    /// No object that is read has nearly this many.
    const MAX_FIELDS: usize = 64;

    fn of(node: &'n Node, what: &str, found: &Collector) -> Result<Self, Refusal> {
        let Value::Map(fields) = &node.value else {
            return Err(
                found.refuse(node.at, format!("expected {what}, but found {}", node.describe()))
            );
        };
        if fields.len() > Self::MAX_FIELDS {
            return Err(found.refuse(node.at, format!("this has too many fields to be {what}")));
        }
        for (count, (key, _)) in fields.iter().enumerate() {
            // A damaged name would pass for an unknown field, and be ignored.
            found.input.check(key.at, key.text().unwrap_or_default())?;
            if key.text().is_some_and(|name| {
                fields[..count].iter().any(|(earlier, _)| is_named(earlier, name))
            }) {
                return Err(found.refuse(key.at, names::repeated(key)));
            }
        }
        Ok(Self { at: node.at, fields })
    }

    /// A field that is null counts as missing.
    fn get(&self, name: &str) -> Option<&'n Node<'n>> {
        self.fields
            .iter()
            .find(|(key, value)| is_named(key, name) && !value.is_null())
            .map(|(_, value)| value)
    }

    fn required(&self, name: &str, found: &Collector) -> Result<&'n Node<'n>, Refusal> {
        self.get(name)
            .ok_or_else(|| found.refuse(self.at, format!("`{name}` is missing from this object")))
    }

    /// Other tools add fields of their own. One that is near a real name was meant as that.
    fn ignore_all_but(&self, known: &[&str], found: &mut Collector) -> Result<(), Refusal> {
        for key in self.others(known) {
            if names::nearest(key, known).is_some() {
                return Err(found.refuse(key.at, names::unknown(key, known)));
            }
            found.note(&format!("ignored the unknown field {}", key.describe()));
        }
        Ok(())
    }

    fn refuse_all_but(&self, known: &[&str], found: &Collector) -> Result<(), Refusal> {
        self.others(known)
            .next()
            .map_or(Ok(()), |key| Err(found.refuse(key.at, names::unknown(key, known))))
    }

    fn others(&self, known: &[&str]) -> impl Iterator<Item = &'n Node<'n>> {
        let keys = self.fields.iter().map(|(key, _)| key);
        keys.filter(|key| !known.iter().any(|name| is_named(key, name)))
    }
}
