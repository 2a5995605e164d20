//! Reads placements and snapshots as people paste them.
//!
//! It takes reassignment JSON, the output of `kafka-reassign-partitions` and of `kafka-topics
//! --describe`, YAML, and PartitionPlans. What has only one meaning is repaired, with a note.
//! Anything else refuses the whole input, with a line, a column and a cause. It does no I/O.

mod describe;
mod document;
mod json;
mod lookalikes;
mod names;
mod node;
mod placements;
#[cfg(test)]
mod tests;
mod text;
mod transcript;
mod typed;
mod yaml;

use derive_more::Display;
use evenkeel_crds::PartitionPlanSpec;
use evenkeel_planner::Snapshot;

use self::placements::Collector;
pub(crate) use self::placements::check_topic_name;

/// The largest input that is read.
pub const MAX_BYTES: usize = 256 << 20;
/// How deep lists and objects may nest.
pub const MAX_DEPTH: usize = 64;

const UNKNOWN_FORM: &str = "this is neither reassignment JSON, YAML, nor the output of \
    kafka-reassign-partitions or kafka-topics --describe";
const NO_SNAPSHOT: &str = "this is no snapshot; `kubectl evenkeel snapshot` prints one";

/// Which placement to take from the output of `kafka-reassign-partitions`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Half {
    /// The one to move to.
    Proposed,
    /// The one from before, to roll back to.
    Current,
}

/// What an input asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Reassignment {
    /// Its placements, by name. Only a PartitionPlan fills in the other fields.
    pub spec: PartitionPlanSpec,
    /// What was repaired or left out, in sentences.
    pub notes: Vec<String>,
}

/// Why an input was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{position}: {cause}")]
pub struct Refusal {
    /// Where.
    pub position: Position,
    /// What is wrong there, and what to do.
    pub cause: String,
}

/// A place in an input. Both numbers count from 1, and columns count characters.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
#[display("line {line}, column {column}")]
pub struct Position {
    /// Its line.
    pub line: usize,
    /// Its column.
    pub column: usize,
}

impl Position {
    const START: Self = Self { line: 1, column: 1 };

    fn refuse(self, cause: impl Into<String>) -> Refusal {
        Refusal { position: self, cause: cause.into() }
    }
}

/// Reads an input in any of the known forms. It never panics, whatever the bytes.
pub fn read(bytes: &[u8], half: Half) -> Result<Reassignment, Refusal> {
    read_text(bytes, |text, mut found| {
        let read = read_any_form(text, half, &mut found).and_then(|()| found.finish());
        read.map_err(|refusal| {
            lookalikes::recognise(text).map_or(refusal, |cause| Position::START.refuse(cause))
        })
    })
}

/// Reads a snapshot in JSON or YAML, and says what was repaired. Its figures are not checked.
pub fn read_snapshot(bytes: &[u8]) -> Result<(Snapshot, Vec<String>), Refusal> {
    read_text(bytes, |text, mut found| {
        let documents = match json::recognises(text) {
            true => vec![json::parse(text, 0, json::Rest::Nothing, &mut found)?],
            false => yaml::parse(text, NO_SNAPSHOT)?,
        };
        match &documents[..] {
            [] => Err(Position::START.refuse(NO_SNAPSHOT)),
            [document] => {
                document::expect_snapshot(document, &found)?;
                Ok((typed::typed(document, &mut found)?, found.notes))
            }
            [_, second, ..] => {
                Err(found.refuse(second.at, "a second document begins here; keep only one"))
            }
        }
    })
}

/// Gives `read` the text, less what pasting adds to it.
fn read_text<T>(
    bytes: &[u8],
    read: impl FnOnce(&str, Collector) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    if bytes.len() > MAX_BYTES {
        return Err(Position::START.refuse("it is larger than 256MiB; split it"));
    }
    let mut input = text::Decoded::new(bytes);
    let blanked = text::blank_out_pasted_lines(&mut input.text);
    // Web pages indent with these.
    let had_no_break_spaces = input.text.contains('\u{a0}');
    if had_no_break_spaces {
        input.text = input.text.replace('\u{a0}', " ");
    }
    let mut found = Collector::new(&input);
    if blanked {
        found.note("ignored code fences and shell prompts");
    }
    if had_no_break_spaces {
        found.note("read no-break spaces as spaces");
    }
    read(&input.text, found).map_err(|refusal| input.explain(refusal))
}

fn read_any_form(text: &str, half: Half, found: &mut Collector) -> Result<(), Refusal> {
    if let Some(start) = transcript::choose(text, half, found)? {
        document::read(&json::parse(text, start, json::Rest::Prose, found)?, found)
    } else if describe::recognises(text) {
        describe::read(text, found)
    } else if json::recognises(text) {
        document::read(&json::parse(text, 0, json::Rest::Nothing, found)?, found)
    } else {
        yaml::parse(text, UNKNOWN_FORM)?.iter().try_for_each(|node| document::read(node, found))
    }
}
