// The benchmarks' load, made with franz-go. `load write` and `load read` each end with one line of JSON.
package main

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"flag"
	"log"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

var (
	brokers    = flag.String("brokers", "", "bootstrap servers")
	authority  = flag.String("ca", "", "dial TLS, and trust the certificates in this file")
	topic      = flag.String("topic", "", "the topic")
	partitions = flag.Int("partitions", 1, "write: to this many partitions, in turn")
	size       = flag.Int("size", 1024, "write: bytes in a record")
	batch      = flag.Int("batch", 1000012, "write: most bytes in a batch")
	seconds    = flag.Float64("seconds", 0, "write: stop after this long")
	records    = flag.Int64("records", 0, "write: stop after this many; with no limit, stop at the end of input")
	rate       = flag.Int("rate", 0, "write: records a second; 0 is as fast as possible")
	single     = flag.Bool("single", false, "write: wait for each acknowledgement")
	zstd       = flag.Bool("zstd", false, "write: compress batches")
	readers    = flag.Int("readers", 0, "write: consumers that read along")
	written    = flag.String("written", "", "read: the `written` of a write's report, which must be found")
)

type report struct {
	Written *ledger `json:"written,omitempty"`
	Records int64   `json:"records"`
	Seconds float64 `json:"seconds"`
	// The client's own CPU time.
	CPUSeconds float64 `json:"cpu_seconds"`
	// From a write to its acknowledgement or, if there are readers, to its arrival there.
	P99Ms   float64 `json:"p99_ms"`
	WorstMs float64 `json:"worst_ms"`
}

func main() {
	flag.Parse()
	command := map[string]func() report{"write": write, "read": read}[flag.Arg(0)]
	if command == nil {
		log.Fatal("usage: load FLAGS write|read")
	}
	// The client's collector would show in the brokers' latencies, and take their cores.
	debug.SetGCPercent(400)
	result := command()
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	result.CPUSeconds = time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
	check(json.NewEncoder(os.Stdout).Encode(result))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func connect(options ...kgo.Opt) *kgo.Client {
	// With its defaults, a failover would time the client's pauses rather than the brokers.
	const pause = 10 * time.Millisecond
	options = append(options, kgo.SeedBrokers(strings.Split(*brokers, ",")...), kgo.MetadataMinAge(pause),
		kgo.RetryBackoffFn(func(int) time.Duration { return pause }))
	if *authority != "" {
		certificates, err := os.ReadFile(*authority)
		check(err)
		roots := x509.NewCertPool()
		if !roots.AppendCertsFromPEM(certificates) {
			log.Fatalf("%s holds no certificate", *authority)
		}
		options = append(options, kgo.DialTLSConfig(&tls.Config{RootCAs: roots}))
	}
	client, err := kgo.NewClient(options...)
	check(err)
	return client
}

func (r *report) summarize(delays []time.Duration) {
	if len(delays) > 0 {
		slices.Sort(delays)
		r.P99Ms = delays[len(delays)*99/100].Seconds() * 1000
		r.WorstMs = delays[len(delays)-1].Seconds() * 1000
	}
}
