//! What one partition has committed, and what each replica of it holds.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_log::Log;
use evenkeel_log::batch::batches;
use evenkeel_metadata::BrokerId;

use crate::message::Value;
use crate::process::Fallible;

#[derive(Default)]
pub(crate) struct Ledger {
    /// By offset: every record that was ever below a high watermark.
    pub committed: Vec<Value>,
    /// The next sequence number of each idempotent producer.
    next_sequence: BTreeMap<i32, i32>,
    /// Records below this were deleted on request.
    pub deleted_below: i64,
    pub copies: BTreeMap<BrokerId, Copy>,
    /// Replicas that lost bytes, and have not been in sync since.
    pub wounded: BTreeSet<BrokerId>,
    /// The fewest replicas that any committed record was promised to.
    pub promised_copies: usize,
    /// Whether more went wrong than the promise covers. From then on only healing is expected, and
    /// what `synced` promises.
    pub excused: bool,
    /// All replicas once had the records below this synced, so no power cut excuses their loss.
    pub synced: i64,
    /// Whether a wipe or an unclean election has had a part, which may lose synced records too.
    pub may_lose_synced: bool,
}

/// A replica's records, as read back from its log.
#[derive(Default, PartialEq)]
pub(crate) struct Copy {
    pub start: i64,
    /// Below this they are both committed and synced.
    pub synced: i64,
    records: Vec<Value>,
    /// Up to here they are known to equal the committed ones.
    agreed: i64,
}

impl Copy {
    pub fn end(&self) -> i64 {
        self.start + self.records.len() as i64
    }

    pub fn at(&self, offset: i64) -> Option<Value> {
        self.records.get(usize::try_from(offset - self.start).ok()?).copied()
    }

    /// Follows the log. One step may cut it or extend it, never both.
    pub fn read(&mut self, log: &mut Log) -> Fallible {
        let (start, end) = (log.start_offset(), log.end_offset());
        if (self.start..=self.end()).contains(&start) {
            self.records.drain(..(start - self.start) as usize);
            self.records.truncate((end - start) as usize);
        } else {
            self.records.clear();
            self.agreed = start;
        }
        self.start = start;
        self.agreed = self.agreed.clamp(start, self.end());
        while self.end() < end {
            let bytes =
                log.read(self.end(), end, usize::MAX, true)?.ok_or("a log has a hole")?.to_vec()?;
            for batch in batches(&bytes) {
                let batch = batch?;
                let mut records = batch.records()?;
                while let Some(record) = records.next_record()? {
                    if record.offset > self.end() {
                        return Err("a log skips an offset".into());
                    } else if record.offset == self.end() {
                        self.records.push(match record.key {
                            Some(key) => {
                                Value::digest(batch.header.producer_id(), key, record.value)
                            }
                            None => {
                                record.value.and_then(Value::decode).ok_or("a record is garbled")?
                            }
                        });
                    }
                }
            }
        }
        Ok(())
    }

    /// Checks that the records below `end` are the committed ones.
    pub fn agree(&mut self, committed: &[Value], end: i64) -> Result<(), String> {
        while self.agreed < end {
            let (held, due) = (self.at(self.agreed), committed.get(self.agreed as usize).copied());
            if held != due {
                return Err(format!(
                    "offset {} holds {held:?}, but {due:?} was committed",
                    self.agreed
                ));
            }
            self.agreed += 1;
        }
        Ok(())
    }
}

impl Ledger {
    /// How many of the committed records every electable replica must hold.
    pub fn promised_end(&self) -> i64 {
        match (self.excused, self.may_lose_synced) {
            (false, _) => self.committed.len() as i64,
            (true, false) => self.synced,
            (true, true) => 0,
        }
    }

    /// Takes in what `broker` has below its high watermark, which consumers may read.
    pub fn commit_from(&mut self, broker: BrokerId, high_watermark: i64) -> Result<(), String> {
        let copy = self.copies.entry(broker).or_default();
        for offset in self.committed.len() as i64..high_watermark {
            let value = copy.at(offset).ok_or(format!("offset {offset} was skipped"))?;
            self.committed.push(value);
            // Deleting a producer's last batches also forgets it, here as in Kafka.
            if value.producer >= 0 && self.deleted_below == 0 {
                let next = self.next_sequence.entry(value.producer).or_default();
                if value.sequence != *next {
                    return Err(format!(
                        "{value:?} at offset {offset} is out of order: {next} was next"
                    ));
                }
                *next += 1;
            }
        }
        if copy.start > self.deleted_below {
            return Err(format!(
                "the log starts at {}, though nobody deleted that much",
                copy.start
            ));
        }
        copy.agree(&self.committed, high_watermark)
    }
}
