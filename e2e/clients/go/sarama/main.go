// sarama. e2e/src/stock.rs describes the commands.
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

	"github.com/IBM/sarama"
)

func main() {
	sarama.Logger = log.Default()
	commands := map[string]func(brokers []string, topic, argument string){"produce": produce, "consume": consume}
	commands[os.Args[1]](strings.Split(os.Args[2], ","), os.Args[3], os.Args[4])
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func produce(brokers []string, topic, codec string) {
	config := sarama.NewConfig()
	must(config.Producer.Compression.UnmarshalText([]byte(codec)))
	config.Producer.RequiredAcks = sarama.WaitForAll
	config.Producer.Return.Successes = true
	// The default of three tries, 100 ms apart, ends before any failover does.
	config.Producer.Retry.Max = 300
	producer, err := sarama.NewSyncProducer(brokers, config)
	must(err)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		value := sarama.StringEncoder(lines.Text())
		partition, offset, err := producer.SendMessage(&sarama.ProducerMessage{Topic: topic, Key: value, Value: value})
		must(err)
		fmt.Println(partition, offset, value)
	}
	must(producer.Close())
}

type printer struct{}

func (printer) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (printer) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (printer) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		fmt.Printf("%d %d %s\n", message.Partition, message.Offset, message.Value)
		session.MarkMessage(message, "")
	}
	return nil
}

func consume(brokers []string, topic, group string) {
	running, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	config := sarama.NewConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.Offsets.AutoCommit.Interval = 200 * time.Millisecond
	consumer, err := sarama.NewConsumerGroup(brokers, group, config)
	must(err)
	// Consume returns at each rebalance.
	for running.Err() == nil {
		if err := consumer.Consume(running, []string{topic}, printer{}); err != nil {
			log.Println(err)
		}
	}
	must(consumer.Close())
}
