package main

import (
	"context"
	"fmt"
	"log"
	"maps"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

func option(setting string) kgo.Opt {
	key, value, _ := strings.Cut(setting, "=")
	duration, _ := time.ParseDuration(value + "ms")
	switch {
	case key == "session.timeout.ms":
		return kgo.SessionTimeout(duration)
	case key == "heartbeat.interval.ms":
		return kgo.HeartbeatInterval(duration)
	case key == "group.instance.id":
		return kgo.InstanceID(value)
	case setting == "group.remote.assignor=range":
		return kgo.Balancers(kgo.RangeBalancer())
	case setting == "group.protocol=consumer":
		return kgo.ServerSideBalancer()
	case setting == "partition.assignment.strategy=sticky":
		return kgo.Balancers(kgo.StickyBalancer())
	}
	log.Fatal("unknown setting ", setting)
	return nil
}

func member(bootstrap, topic, group string, settings []string) {
	running, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	var lock sync.Mutex
	owned := map[string]bool{}
	report := func(gained bool) func(context.Context, *kgo.Client, map[string][]int32) {
		return func(_ context.Context, _ *kgo.Client, changed map[string][]int32) {
			lock.Lock()
			defer lock.Unlock()
			for topic, partitions := range changed {
				for _, partition := range partitions {
					owned[fmt.Sprintf("%s-%d", topic, partition)] = gained
				}
			}
			maps.DeleteFunc(owned, func(_ string, kept bool) bool { return !kept })
			fmt.Println(time.Now().UnixMicro(), strings.Join(slices.Sorted(maps.Keys(owned)), " "))
		}
	}
	options := []kgo.Opt{kgo.ConsumeTopics(topic), kgo.ConsumerGroup(group), kgo.MetadataMaxAge(time.Second),
		kgo.OnPartitionsAssigned(report(true)), kgo.OnPartitionsRevoked(report(false)), kgo.OnPartitionsLost(report(false))}
	if strings.HasPrefix(topic, "^") {
		options = append(options, kgo.ConsumeRegex())
	}
	for _, setting := range settings {
		options = append(options, option(setting))
	}
	client := connect(bootstrap, options...)
	defer client.Close()
	for running.Err() == nil {
		client.PollFetches(running).EachError(func(_ string, partition int32, err error) { log.Println(partition, err) })
	}
}
