// Package routing gives Kafka keys under a geowatch salted set, using only the standard library.
//
// Pass the value of each record in the set's topic to Offer, in offset order. Any goroutine may
// call Key.
package routing

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"sync"
)

const (
	format   = 1
	children = 7
)

var splittable = regexp.MustCompile(`^8[0-9a-e][0-9a-f]{13}$`)

type entry struct {
	Cell      string   `json:"cell"`
	By        string   `json:"by"`
	Salts     []uint32 `json:"salts"`
	Separator string   `json:"separator"`
}

type route struct {
	split bool
	shift uint // where a finer H3 index holds the child's digit
	keys  []string
}

// Router holds the newest usable set of one topic.
type Router struct {
	topic, prefix string
	lock          sync.RWMutex
	version       int64
	routes        map[string]route
}

// New makes a router for the topic that the keys are for. The prefix is "" or a version such as "v2:".
func New(topic, prefix string) *Router {
	return &Router{topic: topic, prefix: prefix}
}

// Version is 0 until the router has a set.
func (r *Router) Version() int64 {
	r.lock.RLock()
	defer r.lock.RUnlock()
	return r.version
}

// Offer uses a record if it is for this topic and has a higher version, so the earliest wins a
// tie. After an error the old set stays in use.
func (r *Router) Offer(value []byte) (bool, error) {
	if value == nil {
		return false, nil
	}
	var set struct {
		Format  int             `json:"format"`
		Topic   string          `json:"topic"`
		Version int64           `json:"version"`
		Entries json.RawMessage `json:"entries"`
	}
	if err := json.Unmarshal(value, &set); err != nil {
		return false, fmt.Errorf("damaged salted set: %w", err)
	}
	r.lock.Lock()
	defer r.lock.Unlock()
	if set.Topic != r.topic || set.Version <= r.version {
		return false, nil
	}
	var entries []entry
	if set.Format != format || json.Unmarshal(set.Entries, &entries) != nil || entries == nil {
		return false, fmt.Errorf("version %d is not in format %d", set.Version, format)
	}
	routes := make(map[string]route, len(entries))
	for _, e := range entries {
		if _, twice := routes[e.Cell]; twice || !e.usable() {
			return false, fmt.Errorf("version %d has a damaged entry for %q", set.Version, e.Cell)
		}
		routes[e.Cell] = e.route(r.prefix)
	}
	r.version, r.routes = set.Version, routes
	return true, nil
}

// Key takes the event's cell (H3 in lower-case hex), its entity (else the event's id), and the H3
// index of its point one resolution finer than the cell (0 if unknown).
func (r *Router) Key(cell, entity string, fine uint64) (string, error) {
	r.lock.RLock()
	salted, listed := r.routes[cell]
	r.lock.RUnlock()
	if !listed {
		return r.prefix + cell, nil
	}
	if !salted.split {
		return salted.keys[int(murmur2([]byte(entity))&0x7fffffff)%len(salted.keys)], nil
	}
	child := (fine >> salted.shift) & 7
	if child == children {
		return "", fmt.Errorf("fine must be one resolution finer than %s", cell)
	}
	return salted.keys[child], nil
}

func (e entry) usable() bool {
	if e.By == "child" {
		return len(e.Salts) == children && splittable.MatchString(e.Cell)
	}
	return e.By == "entity" && len(e.Salts) > 0 && e.Cell != ""
}

func (e entry) route(prefix string) route {
	if e.Separator == "" {
		e.Separator = ":"
	}
	made := route{split: e.By == "child"}
	if made.split {
		resolution, _ := strconv.ParseUint(e.Cell[1:2], 16, 8)
		made.shift = uint(3 * (14 - resolution))
	}
	for _, salt := range e.Salts {
		made.keys = append(made.keys, fmt.Sprintf("%s%s%s%d", prefix, e.Cell, e.Separator, salt))
	}
	return made
}

// murmur2 is Kafka's variant. It picks an entity's salt whichever partitioner the client uses.
func murmur2(data []byte) uint32 {
	const mix = 0x5bd1e995
	state := 0x9747b28c ^ uint32(len(data))
	for ; len(data) >= 4; data = data[4:] {
		word := binary.LittleEndian.Uint32(data) * mix
		state = (state * mix) ^ ((word ^ (word >> 24)) * mix)
	}
	if len(data) > 0 {
		var rest [4]byte
		copy(rest[:], data)
		state = (state ^ binary.LittleEndian.Uint32(rest[:])) * mix
	}
	state = (state ^ (state >> 13)) * mix
	return state ^ (state >> 15)
}
