//! The names of a cluster's objects. All begin with its id, so no two clusters share one.

use evenkeel_metadata::{BrokerId, PartitionId, TopicId};
use object_store::path::Path;
use serde::{Deserialize, Serialize};

use crate::SegmentId;

/// What a segment is kept for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Folder {
    /// Consumers read it, for as long as the catalog has it.
    Segments,
    /// It is part of a compacted log's copy, for as long as the newest manifest has it.
    Copies,
}

/// One object of a cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Segment(Folder, PartitionId, SegmentId),
    /// Names sort by age.
    Manifest(String),
    /// It has the id of the catalog's topic, and tells the cluster's store from any other.
    Marker(TopicId),
    /// What a broker writes, reads and deletes to see whether it can.
    Probe(BrokerId),
}

/// Where one cluster's objects are.
#[derive(Clone, Debug)]
pub(crate) struct Keys(Path);

impl Keys {
    pub(crate) fn new(prefix: &Path, cluster_id: &str) -> Self {
        Self(prefix.clone().join(cluster_id))
    }

    pub(crate) fn root(&self) -> &Path {
        &self.0
    }

    pub(crate) fn manifests(&self) -> Path {
        self.0.clone().join("manifests")
    }

    pub(crate) fn path(&self, key: &Key) -> Path {
        let root = self.0.clone();
        match key {
            Key::Segment(folder, PartitionId { topic, index }, id) => root
                .join(if *folder == Folder::Segments { "segments" } else { "copies" })
                .join(topic.to_string())
                .join(index.to_string())
                .join(id.to_string()),
            Key::Manifest(name) => self.manifests().join(name.as_str()),
            Key::Marker(id) => root.join("markers").join(id.to_string()),
            Key::Probe(broker) => root.join("probes").join(broker.to_string()),
        }
    }

    /// `None` for an object that no broker of this cluster wrote.
    pub(crate) fn parse(&self, path: &Path) -> Option<Key> {
        let parts = Vec::from_iter(path.prefix_match(&self.0)?);
        let segment = |folder, topic: &str, index: &str, id: &str| {
            let partition = PartitionId { topic: topic.parse().ok()?, index: index.parse().ok()? };
            Some(Key::Segment(folder, partition, SegmentId::parse(id)?))
        };
        let key = match Vec::from_iter(parts.iter().map(AsRef::as_ref))[..] {
            ["segments", topic, index, id] => segment(Folder::Segments, topic, index, id)?,
            ["copies", topic, index, id] => segment(Folder::Copies, topic, index, id)?,
            ["manifests", name] if name.bytes().all(|it| it.is_ascii_digit() || it == b'-') => {
                Key::Manifest(name.into())
            }
            ["markers", id] => Key::Marker(id.parse().ok()?),
            ["probes", broker] => Key::Probe(broker.parse().ok()?),
            _ => return None,
        };
        (self.path(&key) == *path).then_some(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{PARTITION, id};

    #[test]
    fn a_cluster_knows_its_own_objects_and_no_others() {
        let [own, longer] = ["abc", "abcd"].map(|id| Keys::new(&"a/b".into(), id));
        for key in [
            Key::Segment(Folder::Segments, PARTITION, id(3, 4)),
            Key::Segment(Folder::Copies, PARTITION, id(3, 4)),
            Key::Manifest("01-02".into()),
            Key::Marker(PARTITION.topic),
            Key::Probe(7),
        ] {
            assert_eq!(own.parse(&own.path(&key)), Some(key.clone()));
            assert_eq!(own.parse(&longer.path(&key)), None);
        }
        assert_eq!(own.parse(&"a/b/abc/manifests/notes.txt".into()), None);
    }

    #[test]
    fn a_cluster_id_stays_one_folder() {
        assert_eq!(Keys::new(&"a".into(), "../b/c").root().parts().count(), 2);
    }
}
