package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// What Java's producer buffers by default.
const bufferBytes = 32 << 20

var began = time.Now()

// The same lines of JSON in every run. Were they fewer, a large batch would repeat some, and be
// cheaper to compress than a small one.
func sampleText() []byte {
	random := rand.New(rand.NewPCG(1, 2))
	states := []string{"placed", "paid", "packed", "shipped", "delivered", "returned"}
	var text []byte
	for len(text) < 8<<20+*size {
		text = fmt.Appendf(text, `{"order":"%016x","customer":%d,"state":%q,"cents":%d}`+"\n",
			random.Uint64(), random.IntN(1e6), states[random.IntN(len(states))], random.IntN(1e5))
	}
	return text
}

func producer(flatOut bool) *kgo.Client {
	codec, linger := kgo.NoCompression(), time.Duration(0)
	if *zstd {
		codec = kgo.ZstdCompression()
	}
	if flatOut {
		linger = 10 * time.Millisecond
	}
	return connect(kgo.DefaultProduceTopic(*topic), kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.ProducerBatchCompression(codec), kgo.ProducerLinger(linger), kgo.MaxBufferedBytes(bufferBytes),
		kgo.ProducerBatchMaxBytes(int32(*batch)), kgo.StopProducerOnDataLossDetected())
}

// Writes a record to each partition, so that connecting is not timed. The ledger starts after them.
func greet(client *kgo.Client) *ledger {
	greetings := make([]*kgo.Record, *partitions)
	for partition := range greetings {
		greetings[partition] = &kgo.Record{Partition: int32(partition), Value: []byte("hello")}
	}
	check(client.ProduceSync(context.Background(), greetings...).FirstErr())
	var next []int64
	for _, greeting := range greetings {
		next = append(next, greeting.Offset+1)
	}
	return &ledger{From: next, To: slices.Clone(next)}
}

// Writes with acks=all and idempotence, and prints `writing` as it begins.
func write() report {
	flatOut := *rate == 0 && !*single
	client, text := producer(flatOut), sampleText()
	defer client.Close()
	acknowledged := greet(client)
	var followers []*follower
	for range *readers {
		followers = append(followers, follow(acknowledged.From))
	}

	var stopped atomic.Bool
	if *seconds > 0 {
		time.AfterFunc(time.Duration(*seconds*float64(time.Second)), func() { stopped.Store(true) })
	} else if *records == 0 {
		go func() {
			_, err := io.Copy(io.Discard, os.Stdin)
			check(err)
			stopped.Store(true)
		}()
	}

	var delays []time.Duration
	answered := make(chan struct{}, 1)
	// franz-go calls this for one record at a time.
	onAnswer := func(record *kgo.Record, err error) {
		check(err)
		acknowledged.add(record)
		if !flatOut {
			delays = append(delays, age(record))
		}
		if *single {
			answered <- struct{}{}
		}
	}
	fmt.Println("writing")
	start := time.Now()
	for sent := int64(0); !stopped.Load() && (*records == 0 || sent < *records); sent++ {
		if *rate > 0 {
			time.Sleep(time.Until(start.Add(time.Duration(sent) * time.Second / time.Duration(*rate))))
		}
		at := int(sent * int64(*size+1) % int64(len(text)-*size))
		record := &kgo.Record{Partition: int32(sent % int64(*partitions)), Value: text[at : at+*size]}
		if !flatOut {
			record.Key = binary.BigEndian.AppendUint64(nil, uint64(time.Since(began)))
		}
		client.Produce(context.Background(), record, onAnswer)
		if *single {
			<-answered
		}
	}
	check(client.Flush(context.Background()))

	result := report{Written: acknowledged, Records: acknowledged.records(), Seconds: time.Since(start).Seconds()}
	if len(followers) > 0 {
		delays = nil
	}
	for _, follower := range followers {
		delays = append(delays, follower.finish(acknowledged)...)
	}
	result.summarize(delays)
	return result
}

// A timed record's key says when it was written.
func age(record *kgo.Record) time.Duration {
	return time.Since(began) - time.Duration(binary.BigEndian.Uint64(record.Key))
}
