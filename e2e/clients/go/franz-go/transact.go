package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
)

func transact(bootstrap, topic, id string) {
	start := func() *kgo.Client {
		return connect(bootstrap, kgo.DefaultProduceTopic(topic), kgo.TransactionalID(id),
			kgo.RecordPartitioner(kgo.ManualPartitioner()))
	}
	client := start()
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		wish, value, _ := strings.Cut(lines.Text(), " ")
		outcome, err := transaction(client, wish == "commit", []byte(value))
		if err != nil {
			log.Println(value, err)
			client.Close()
			client = start()
		}
		fmt.Println(outcome, value)
	}
	client.Close()
}

func transaction(client *kgo.Client, commit bool, value []byte) (outcome string, err error) {
	if err := client.BeginTransaction(); err != nil {
		return "failed", err
	}
	var records []*kgo.Record
	for partition := range int32(3) {
		records = append(records, &kgo.Record{Partition: partition, Value: value})
	}
	if err := client.ProduceSync(context.Background(), records...).FirstErr(); err != nil {
		return "failed", err
	}
	err = client.EndTransaction(context.Background(), kgo.TransactionEndTry(commit))
	switch {
	case commit && err == nil:
		return "committed", nil
	case commit:
		return "unknown", err
	case err == nil:
		return "aborted", nil
	}
	return "failed", err
}
