//! Finds the wanted half in the output of `kafka-reassign-partitions`.

use super::placements::Collector;
use super::{Half, Refusal};

const CURRENT: &str = "Current partition replica assignment";
const PROPOSED: &str = "Proposed partition reassignment configuration";
/// `--execute` prints this after the old placement.
const SAVE: &str = "Save this to use as the --reassignment-json-file option during rollback";
/// The oldest releases go on to repeat the target after this.
const STARTED: &str = "Successfully started reassignment of partitions";

/// Where the half's JSON begins, or `None` if the text is no such output.
pub(super) fn choose(
    text: &str,
    half: Half,
    found: &mut Collector,
) -> Result<Option<usize>, Refusal> {
    let current = end_of(CURRENT, text, found)?;
    let proposed = end_of(PROPOSED, text, found)?;
    let was_executed = end_of(SAVE, text, found)?.is_some();
    let echoed =
        end_of(STARTED, text, found)?.filter(|&end| text[end..].trim_start().starts_with('{'));
    // People often begin to copy below the first heading.
    let old = current.or_else(|| text.find('{').filter(|_| was_executed && proposed.is_none()));

    let (start, note) = match (half, old, proposed, echoed) {
        (Half::Proposed, _, Some(start), _) => {
            (start, "used the proposed half; --rollback takes the current one")
        }
        (Half::Proposed, _, None, Some(start)) => (
            start,
            "used the target that --execute repeated last; --rollback takes the old placement",
        ),
        (Half::Proposed, Some(start), None, None) => {
            return Err(found.refuse(
                start,
                "this is the old placement, from before the move, and no proposed one follows; \
                 pass --rollback to go back to it",
            ));
        }
        (Half::Proposed, None, None, None) => return Ok(None),
        (Half::Current, Some(start), ..) => (start, "used the old placement, from before the move"),
        (Half::Current, None, ..) => {
            return Err(found.refuse(
                0,
                format!("--rollback takes the part under \"{CURRENT}\", which this file lacks; to use the file as it is, leave --rollback out"),
            ));
        }
    };
    found.note(note);
    // Blogs put a colon after a heading.
    let json = text[start..].trim_start_matches([':', '.']);
    if !super::json::recognises(json) {
        return Err(found.refuse(start, "expected JSON after this heading; is the file cut off?"));
    }
    Ok(Some(text.len() - json.len()))
}

fn end_of(heading: &str, text: &str, found: &Collector) -> Result<Option<usize>, Refusal> {
    let mut starts = text.match_indices(heading).map(|(start, _)| start);
    match (starts.next(), starts.next()) {
        (_, Some(second)) => {
            Err(found.refuse(second, "the output of a second run begins here; keep only one"))
        }
        (first, None) => Ok(first.map(|start| start + heading.len())),
    }
}
