package main

import (
	"hash/crc32"
	"log"

	"github.com/twmb/franz-go/pkg/kgo"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// A ledger sums up records: two are equal only if the same values stand at the same offsets.
type ledger struct {
	// By partition: the first offset, and the one after the last.
	From   []int64 `json:"from"`
	To     []int64 `json:"to"`
	Digest uint64  `json:"digest"`
}

func (l *ledger) add(record *kgo.Record) {
	if next := l.To[record.Partition]; record.Offset != next {
		log.Fatalf("partition %d gave offset %d where %d was next", record.Partition, record.Offset, next)
	}
	l.To[record.Partition]++
	place := uint64(record.Offset)<<16 | uint64(record.Partition)
	l.Digest += uint64(crc32.Checksum(record.Value, castagnoli)) * (2*place + 1)
}

func (l *ledger) records() (count int64) {
	for partition, to := range l.To {
		count += to - l.From[partition]
	}
	return count
}
