package main

import (
	"context"
	"encoding/json"
	"log"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// How long records that were acknowledged may fail to arrive.
const patience = 30 * time.Second

type reader struct {
	client *kgo.Client
	seen   ledger
}

func newReader(from []int64) *reader {
	offsets := map[int32]kgo.Offset{}
	for partition, offset := range from {
		offsets[int32(partition)] = kgo.NewOffset().At(offset)
	}
	// Java's wait. A fetch that finds nothing holds back the partitions that became ready after it left.
	client := connect(kgo.FetchMaxWait(500*time.Millisecond),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{*topic: offsets}))
	return &reader{client, ledger{From: from, To: slices.Clone(from)}}
}

func (r *reader) poll(until context.Context, each func(*kgo.Record)) {
	fetches := r.client.PollFetches(until)
	if until.Err() == nil {
		check(fetches.Err())
	}
	fetches.EachRecord(each)
}

// Reads to the end of what was acknowledged, and fails unless it has seen just that.
func (r *reader) verify(acknowledged *ledger, each func(*kgo.Record)) {
	for !slices.Equal(r.seen.To, acknowledged.To) {
		waiting, cancel := context.WithTimeout(context.Background(), patience)
		r.poll(waiting, func(record *kgo.Record) {
			if record.Offset < acknowledged.To[record.Partition] {
				each(record)
			}
		})
		if waiting.Err() != nil {
			log.Fatalf("read up to offsets %v, but %v were acknowledged", r.seen.To, acknowledged.To)
		}
		cancel()
	}
	if r.seen.Digest != acknowledged.Digest {
		log.Fatal("the records that were read are not those that were acknowledged")
	}
}

func read() report {
	var acknowledged ledger
	check(json.Unmarshal([]byte(*written), &acknowledged))
	start := time.Now()
	reader := newReader(acknowledged.From)
	reader.verify(&acknowledged, reader.seen.add)
	return report{Records: reader.seen.records(), Seconds: time.Since(start).Seconds()}
}

// A follower reads at the tail, and times each record.
type follower struct {
	*reader
	delays  []time.Duration
	stop    context.CancelFunc
	stopped chan struct{}
}

// Returns once each partition has been read from, so that connecting is not timed.
func follow(from []int64) *follower {
	var greetings []int64
	for _, offset := range from {
		greetings = append(greetings, offset-1)
	}
	running, stop := context.WithCancel(context.Background())
	f := &follower{reader: newReader(greetings), stop: stop, stopped: make(chan struct{})}
	for !slices.Equal(f.seen.To, from) {
		f.poll(running, f.seen.add)
	}
	f.seen.Digest = 0
	go func() {
		defer close(f.stopped)
		for running.Err() == nil {
			f.poll(running, f.take)
		}
	}()
	return f
}

func (f *follower) take(record *kgo.Record) {
	f.seen.add(record)
	f.delays = append(f.delays, age(record))
}

func (f *follower) finish(acknowledged *ledger) []time.Duration {
	f.stop()
	<-f.stopped
	f.verify(acknowledged, f.take)
	return f.delays
}
