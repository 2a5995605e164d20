package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"os"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

// login turns settings in librdkafka's names into options for TLS and SASL.
func login(pairs []string) []kgo.Opt {
	settings := map[string]string{}
	for _, pair := range pairs {
		key, value, _ := strings.Cut(pair, "=")
		settings[key] = value
	}
	var options []kgo.Opt
	if settings["ssl.ca.location"] != "" {
		options = append(options, kgo.DialTLSConfig(tlsConfig(settings)))
	}
	switch settings["sasl.mechanism"] {
	case "SCRAM-SHA-256":
		user := scram.Auth{User: settings["sasl.username"], Pass: settings["sasl.password"]}
		options = append(options, kgo.SASL(user.AsSha256Mechanism()))
	case "OAUTHBEARER":
		options = append(options, kgo.SASL(oauth.Oauth(func(context.Context) (oauth.Auth, error) { return token(settings) })))
	}
	return options
}

func tlsConfig(settings map[string]string) *tls.Config {
	authorities, err := os.ReadFile(settings["ssl.ca.location"])
	if err != nil {
		log.Fatal(err)
	}
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(authorities)
	if path := settings["ssl.certificate.location"]; path != "" {
		own, err := tls.LoadX509KeyPair(path, settings["ssl.key.location"])
		if err != nil {
			log.Fatal(err)
		}
		config.Certificates = []tls.Certificate{own}
	}
	return config
}

func token(settings map[string]string) (oauth.Auth, error) {
	form := strings.NewReader("grant_type=client_credentials")
	request, err := http.NewRequest(http.MethodPost, settings["sasl.oauthbearer.token.endpoint.url"], form)
	if err != nil {
		return oauth.Auth{}, err
	}
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	request.SetBasicAuth(settings["sasl.oauthbearer.client.id"], settings["sasl.oauthbearer.client.secret"])
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return oauth.Auth{}, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return oauth.Auth{}, fmt.Errorf("the issuer answers %s", response.Status)
	}
	var answer struct {
		Token string `json:"access_token"`
	}
	err = json.NewDecoder(response.Body).Decode(&answer)
	return oauth.Auth{Token: answer.Token}, err
}
