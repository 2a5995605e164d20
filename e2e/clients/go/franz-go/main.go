// franz-go. e2e/src/stock.rs describes the commands.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

var codecs = map[string]kgo.CompressionCodec{
	"none":   kgo.NoCompression(),
	"gzip":   kgo.GzipCompression(),
	"snappy": kgo.SnappyCompression(),
	"lz4":    kgo.Lz4Compression(),
	"zstd":   kgo.ZstdCompression(),
}

func main() {
	bootstrap, topic, argument, settings := os.Args[2], os.Args[3], os.Args[4], os.Args[5:]
	switch os.Args[1] {
	case "produce":
		produce(bootstrap, topic, argument, settings)
	case "consume":
		consume(bootstrap, topic, argument, settings)
	case "member":
		member(bootstrap, topic, argument, settings)
	case "transact":
		transact(bootstrap, topic, argument)
	default:
		log.Fatal("unknown command ", os.Args[1])
	}
}

func connect(bootstrap string, options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options,
		kgo.SeedBrokers(strings.Split(bootstrap, ",")...),
		kgo.MetadataMinAge(250*time.Millisecond),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)))...)
	if err != nil {
		log.Fatal(err)
	}
	return client
}

func show(record *kgo.Record) {
	fmt.Printf("%d %d %s\n", record.Partition, record.Offset, record.Value)
}

func produce(bootstrap, topic, codec string, settings []string) {
	client := connect(bootstrap, append(login(settings), kgo.DefaultProduceTopic(topic),
		kgo.ProducerBatchCompression(codecs[codec]), kgo.StopProducerOnDataLossDetected())...)
	defer client.Close()
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		client.Produce(context.Background(), kgo.KeyStringRecord(lines.Text(), lines.Text()), func(record *kgo.Record, err error) {
			if err != nil {
				log.Fatal(err)
			}
			show(record)
		})
	}
	if err := client.Flush(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func consume(bootstrap, topic, group string, settings []string) {
	running, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	client := connect(bootstrap, append(login(settings), kgo.ConsumeTopics(topic), kgo.ConsumerGroup(group),
		kgo.AutoCommitInterval(200*time.Millisecond))...)
	defer client.Close()
	for running.Err() == nil {
		fetches := client.PollFetches(running)
		fetches.EachError(func(_ string, partition int32, err error) { log.Println(partition, err) })
		fetches.EachRecord(show)
	}
}
