package main

import (
	"fmt"
	"os"
	"regexp"
	"time"

	"github.com/moby/buildkit/client"
	"github.com/opencontainers/go-digest"
)

const keptOutput = 4000

var instruction = regexp.MustCompile(`(?s)^\[[^\]]*\d+/\d+\] (?:ONBUILD )?(([A-Z]+) .*)`)

// Step is a RUN or an ADD, which can download. With it the warden tells whose download the gateway refused.
type Step struct {
	Name      string  `json:"name"` // a hash of its text
	Cached    bool    `json:"cached,omitempty"`
	Started   float64 `json:"started"`
	Completed float64 `json:"completed"`
}

// follow prints each instruction as it begins, and what it says.
func follow(statuses <-chan *client.SolveStatus, report *Report) {
	shown, steps, said := map[digest.Digest]bool{}, map[digest.Digest]*Step{}, map[digest.Digest][]byte{}
	var failed digest.Digest
	for status := range statuses {
		for _, vertex := range status.Vertexes {
			parts := instruction.FindStringSubmatch(vertex.Name)
			if parts == nil || vertex.Started == nil {
				continue
			}
			if !shown[vertex.Digest] {
				shown[vertex.Digest] = true
				fmt.Fprintf(os.Stderr, "%s %s\n", map[bool]string{false: "STEP", true: "CACHED"}[vertex.Cached], vertex.Name)
				if parts[2] == "RUN" || parts[2] == "ADD" {
					steps[vertex.Digest] = &Step{Name: digest.FromString(parts[1]).Encoded()[:16], Started: seconds(vertex.Started)}
					report.Steps = append(report.Steps, steps[vertex.Digest])
				}
			}
			if step := steps[vertex.Digest]; step != nil && vertex.Completed != nil {
				step.Cached, step.Completed = vertex.Cached, seconds(vertex.Completed)
			}
			if vertex.Error != "" && failed == "" {
				failed = vertex.Digest
			}
		}
		for _, log := range status.Logs {
			os.Stderr.Write(log.Data)
			all := append(said[log.Vertex], log.Data...)
			said[log.Vertex] = all[max(0, len(all)-keptOutput):]
		}
	}
	report.Output = string(said[failed])
}

func seconds(moment *time.Time) float64 { return float64(moment.UnixMilli()) / 1000 }
