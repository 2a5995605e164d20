# shellcheck shell=bash
# The rules that `mutants` takes out: each with its file under broker/, an expression, and what replaces it.
# Text before a § in the expression only tells it from others like it.

# Replication
mutant 'a follower cuts by leader epoch, not at its high watermark' replication/src/replica/follow.rs \
  'end.min(own_end)' 'self.high_watermark'
mutant 'the high watermark stands still below the minimum ISR' replication/src/leader.rs \
  'if §self.placement.is_under_min_isr()' 'false'
mutant 'the high watermark waits for proposed members' replication/src/leader.rs \
  'members.as_slice()' '&members[..0]'
mutant 'a follower joins only with all that its leader inherited' replication/src/leader.rs \
  'ends.high_watermark.max(self.inherited_end)' 'ends.high_watermark'
mutant 'a follower joins only in the broker epoch in which it caught up' metadata/src/controller/partitions.rs \
  'b.epoch == epoch' 'true'
mutant 'a broker that stopped uncleanly must catch up again' metadata/src/controller/brokers.rs \
  'self.change_partitions_on(id, Partition::mark_unclean)' 'self.change_partitions_on(id, Partition::leave_isr)'
mutant 'a write is acknowledged only within the leadership that took it' replication/src/replica/write.rs \
  'epoch == pending.first_epoch && end <= committed' 'end <= self.high_watermark'
mutant 'a new leader shows no end offset until it knows every commit' replication/src/replica/consume.rs \
  'self.high_watermark >= leader.inherited_end' 'true'

# Durability
mutant 'a record counts as held only once it is synced' replication/src/replica/mod.rs \
  'flushed < self.sync_required_below()' 'false'
mutant 'a replica joins the ISR only with a synced copy' replication/src/replica/mod.rs \
  'if §self.newcomer' 'false'
mutant "a transaction's records are never cached" log/src/log/mod.rs \
  'self.durability.uncached_end = header.end_offset()' ''
mutant "a coordinator's records are never cached" replication/src/log_config.rs \
  '!topic.internal' 'true'
mutant "a failed sync's pages are written again" log/src/log/flush_job.rs \
  'write_again(folder, self.generation, &*file, *from).is_err()' 'false'
mutant 'a start replays the journal' log/src/journal/replay.rs \
  'all.iter().try_for_each(|file| self.replay_file(&self.path(file.number), &mut targets))?' ''
mutant 'a record is journaled only once the journal is synced' log/src/journal/mod.rs \
  'file.sync()?' ''
mutant 'logs that are flushed together wait for the whole disk' src/maintenance/write_back.rs \
  'journal.sync_disk()' 'journal.can_sync_disk()'
mutant 'a start makes the folder of a log that only the journal has' log/src/journal/mod.rs \
  'job.founds.then_some(job.folder.topic_id)' 'None'
mutant "a journal's file stays while a log needs it" log/src/journal/mod.rs \
  'Arc::strong_count(&file.holds.0) == 1' 'Arc::strong_count(&file.holds.0) > 0'

# Transactions
mutant "a transaction's first write needs the coordinator's word" coordinator/src/transactions/requests.rs \
  'Ok(partitions.iter().map(|&(topic, index)| §known.has(topic, index)' 'true'
mutant 'a write is refused if a marker came while it was verified' replication/src/replica/transact.rs \
  'fresh.last_marker_offset != guard.last_marker_offset' 'false'
mutant 'every end of the second protocol raises the epoch' coordinator/src/transactions/requests.rs \
  'it.prepare_in_new_epoch(commit, Some(producer))' 'it.state = State::Prepared { commit }'
mutant 'a leader knows a marker that it has written' replication/src/replica/transact.rs \
  'origin.serial <= serial' 'false'
mutant 'a marker holds for one leadership' replication/src/replica/transact.rs \
  '(first_epoch..=self.leader_epoch)' '0..=self.leader_epoch'
mutant "an earlier coordinator's marker is refused" log/src/producers.rs \
  'marker.coordinator_epoch < current' 'false'
mutant 'a new coordinator takes up the transactions in its log' coordinator/src/transactions/mod.rs \
  'self.schedule(cx, &id)' ''
mutant 'no batch is a retry of one from before an abort' log/src/producers.rs \
  'batch.base_offset >= producer.aborted_below' 'true'
mutant 'a committed read stops at the first open transaction' replication/src/replica/consume.rs \
  'self.log.stable_offset(self.high_watermark)' 'self.high_watermark'

# Disks and memory
mutant 'a broker tells the controller of its bad disk' quorum/src/control/disk.rs \
  'is_news && state.format_level() >= 2' 'false'
mutant 'a disk on which no call returns has hung' disk/src/health.rs \
  'silence >= HUNG_AFTER' 'false'
mutant 'a controller whose disk is bad gives way' quorum/src/control/disk.rs \
  'health.failure.is_some() || self.node.log_is_stuck()' 'false'
mutant "budgets follow the container's limit on memory" src/memory/limits.rs \
  'container.unwrap_or(machine)' 'machine' four_hundred_producers_of_a_megabyte_take_turns

# Restores, retention and compaction
mutant 'a broker whose committed metadata is contradicted stops' quorum/src/raft/log.rs \
  'self.committed.get().is_contradicted_by(other, &self.log.lock())' 'false'
mutant 'a replica is deleted only on a committed deletion' metadata/src/deletions.rs \
  'self.has_deleted(id.topic)' 'true'
mutant 'a follower that may have been away starts over at a gap' replication/src/replica/follow.rs \
  'has_gap(self.log.end_offset(), records)' 'false'
mutant 'a tombstone stays until every replica has compacted past it' src/maintenance/cleanup.rs \
  'replica.compacted_everywhere()' 'i64::MAX'
mutant 'a move does not restart the clock of segment.ms' log/src/log/mod.rs \
  'now_ms.or(Some(header.max_timestamp()).filter(|&ms| ms >= 0))' 'now_ms'
mutant "retention counts from a segment's newest record" log/src/log/retention.rs \
  'segment.newest_ms(now_ms)' 'segment.summary.first_append_ms.unwrap_or(now_ms)'

# Replication sessions
mutant 'a move keeps to its throttle' src/replicas/sessions/leader.rs \
  'wait.is_zero() && room > 0' 'room > 0'
mutant 'a throttle never slows a replica that writes wait for' src/replicas/sessions/leader.rs \
  '!replica.waits_for(follower.id) && !is_bystander' 'true'
mutant 'a leader looks again at what it was asked for too early' src/replicas/sessions/leader.rs \
  '!session.parked.is_empty()' 'false'
mutant 'a follower that reconnects asks for all its partitions again' src/replicas/sessions/follower.rs \
  'self.followed.lock().keys().for_each(|&id| self.inbox.add(id))' ''
mutant 'a follower gives up a connection that has gone silent' src/replicas/sessions/follower.rs \
  'silence.reset(§Instant::now() + SILENCE_LIMIT' 'Instant::now() + 1000 * SILENCE_LIMIT'

# The replica manager
mutant 'a start clears away the logs that are no longer placed here' src/replicas/manager.rs \
  'count() > 0 || §is_start' 'false'
mutant 'a replica that cannot be opened leaves the ISR' src/replicas/manager.rs \
  'self.give_up_unopened(control)' ''
mutant 'a clean stop counts only if every log is still there' src/server.rs \
  'dir.mark_unclean()' ''
mutant 'a replica that is moved away is deleted' src/replicas/manager.rs \
  'cluster.fate_of(id, self.replicas.me) == Fate::Delete' 'false'
mutant 'a client is not told of a leader that has just died' src/handlers/admin/metadata.rs \
  'await_verdict(&call).await' ''
mutant 'a leader reviews its ISR when a broker returns' src/replicas/manager.rs \
  'replica.review_isr(now)' ''

# The failure detector
mutant 'an election waits until a majority has lost the leader' quorum/src/raft/fast_failover.rs \
  'self.pre_vote(leader).await' 'true'
mutant 'a leader whose process is gone is replaced at once' quorum/src/raft/failure_detector.rs \
  'let is_followed = §self.leader == Some(leader)' 'false'
mutant 'a leader sends heartbeats' quorum/src/raft/fast_failover.rs \
  'self.send_heartbeats()' ''
mutant "a suspected leader's lease is waived" quorum/src/raft/network.rs \
  'self.suspected_leader()' 'None'

# Tiered storage
mutant 'only stable records are uploaded' src/tiering/upload.rs \
  'replica.readable_end(Isolation::Committed)' 'replica.high_watermark()'
mutant 'a segment leaves the disk only once it is uploaded' log/src/log/offload.rs \
  'self.offload_to(self.kept_from(§uploaded_end' 'self.end_offset()'
mutant 'an object is garbage only once its upload is passed over' tier/src/catalog.rs \
  '|| §entry.has_passed(id)' 'true'
mutant "objects that nothing uses are deleted" src/tiering/backup/sweep.rs \
  'store.delete(&self.condemned).await?' '()'
mutant 'retention counts bytes that are in both tiers once' src/tiering/leadership.rs \
  'log.bytes_from(§remote.end' 'log.start_offset()'
mutant 'an abandoned history is kept while it can return' src/tiering/schedule.rs \
  'placement.is_some_and(|it| it.isr.len() == it.replicas.len())
            && cluster.lost_records().is_none()' 'true'
mutant 'a short leader goes on from the store' src/tiering/leadership.rs \
  'ahead.filter(|_| §is_unwritten' 'false'
mutant 'a new replica starts at the tail' replication/src/replica/tiered.rs \
  'is_new() && has_much()' 'false'

# Backups
mutant 'a backup waits for the markers of a commit' src/tiering/backup/cut.rs \
  'transactions.is_committing()' 'false'
mutant 'a restore aborts open transactions' src/tiering/restore.rs \
  '            §abort_open_transactions(replica)' 'Ok(())'
mutant 'no restored offset points past the end' tier/src/manifest.rs \
  'saved.offset > partition.end' 'false'
mutant 'compaction waits for the copy of its log' src/maintenance/cleanup.rs \
  'replica.compaction_pause(clock::now()).is_some()' 'false'
mutant 'a copy with gaps is not added to the last' src/tiering/backup/secure.rs \
  'sent.has_gaps && from > start' 'false'
