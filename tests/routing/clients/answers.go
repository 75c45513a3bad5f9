// Reads vectors from standard input, and prints what the router and Sarama make of them.
package main

import (
	"encoding/hex"
	"encoding/json"
	"log"
	"os"
	"strconv"

	"answers/routing"

	"github.com/IBM/sarama"
)

type vectorCase struct {
	Topic, Prefix string
	Records       []json.RawMessage
	Events        []struct{ Cell, Entity, Fine string }
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func answer(vector vectorCase) any {
	router := routing.New(vector.Topic, vector.Prefix)
	for _, record := range vector.Records {
		var text string
		if string(record) == "null" {
			record = nil
		} else if json.Unmarshal(record, &text) == nil {
			record = []byte(text)
		}
		if _, err := router.Offer(record); err != nil {
			log.Print(err)
		}
	}
	keys := []string{}
	for _, event := range vector.Events {
		keys = append(keys, must(router.Key(event.Cell, event.Entity, must(strconv.ParseUint("0"+event.Fine, 16, 64)))))
	}
	return map[string]any{"version": router.Version(), "keys": keys}
}

func main() {
	var vectors struct {
		Partitions []struct {
			Key   string `json:"key_hex"`
			Count int32
		}
		Cases []vectorCase
	}
	must(0, json.NewDecoder(os.Stdin).Decode(&vectors))
	partitioner := sarama.NewConfig().Producer.Partitioner("topic")
	answers := map[string][]any{}
	for _, vector := range vectors.Partitions {
		message := &sarama.ProducerMessage{Key: sarama.ByteEncoder(must(hex.DecodeString(vector.Key)))}
		answers["partitions"] = append(answers["partitions"], must(partitioner.Partition(message, vector.Count)))
	}
	for _, vector := range vectors.Cases {
		answers["cases"] = append(answers["cases"], answer(vector))
	}
	must(0, json.NewEncoder(os.Stdout).Encode(answers))
}
