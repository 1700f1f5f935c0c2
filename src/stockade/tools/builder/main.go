// Stockade's builder: BuildKit with its own Dockerfile front end, for one build, in the jail of engine/builder.py.
//
// Standard input is a Job on one line, then a tar with a folder for each context. Progress goes to standard error.
// Standard output is the new layers, then a Report, then its length in 8 bytes. images/build.py has the other end.
package main

import (
	"archive/tar"
	"bufio"
	"context"
	"encoding/binary"
	"encoding/json"
	"io"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/pkg/archive"
	"github.com/moby/buildkit/solver/errdefs"
	"github.com/moby/buildkit/util/archutil"
	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"
)

const (
	stateDir    = "/cache/state"
	tempDir     = "/cache/temp"
	contextsDir = tempDir + "/contexts"
	recipeDir   = tempDir + "/recipe"
)

type Job struct {
	Dockerfile  string            `json:"dockerfile"`
	Options     map[string]string `json:"options"` // of the Dockerfile front end
	Bases       []Base            `json:"bases"`
	Stored      []string          `json:"stored"`      // the layers that need not be sent again
	Environment []string          `json:"environment"` // what the gateway gives each step, and never the image
	Files       map[string]string `json:"files"`       // likewise
	Authorities string            `json:"authorities"` // whom ADD trusts
	Processors  float64           `json:"processors"`  // the build's budget
}

type Report struct {
	Image   json.RawMessage `json:"image,omitempty"`  // its configuration
	Base    string          `json:"base,omitempty"`   // the digest of the image under the layers
	Layers  []Layer         `json:"layers,omitempty"` // lowest first
	Steps   []*Step         `json:"steps,omitempty"`
	Missing []string        `json:"missing,omitempty"` // the images that it asked for in vain
	Error   string          `json:"error,omitempty"`
	Line    int32           `json:"line,omitempty"`
	Output  string          `json:"output,omitempty"` // the failed step's last words
}

func main() {
	logrus.SetOutput(io.Discard)
	var report Report
	if err := run(context.Background(), os.Args[1:], &report); err != nil {
		report.Error = err.Error()
		for _, source := range errdefs.Sources(err) {
			if len(source.Ranges) > 0 {
				report.Line = source.Ranges[0].Start.Line
			}
		}
	}
	os.RemoveAll(tempDir)
	text, _ := json.Marshal(report)
	os.Stdout.Write(binary.BigEndian.AppendUint64(text, uint64(len(text))))
}

// runtime is the command that runs a step: runsc or runc, with its standing flags.
func run(ctx context.Context, runtime []string, report *Report) error {
	input := bufio.NewReaderSize(os.Stdin, 1<<20)
	line, err := input.ReadBytes('\n')
	if err != nil {
		return err
	}
	var job Job
	if err := json.Unmarshal(line, &job); err != nil {
		return err
	}
	if err := os.RemoveAll(tempDir); err != nil {
		return err
	}
	files := map[string]string{
		recipeDir + "/Dockerfile":              job.Dockerfile,
		recipeDir + "/Dockerfile.dockerignore": "# The client has left out what is ignored.\n",
		os.Getenv("SSL_CERT_FILE"):             job.Authorities,
	}
	for path, text := range files {
		if err := writeFile(path, text); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(contextsDir+"/context", 0o755); err != nil {
		return err
	}
	asItIs := archive.WithConvertWhiteout(func(*tar.Header, string) (bool, error) { return true, nil })
	var builder *storeWorker
	var starting errgroup.Group
	starting.Go(func() error {
		_, err := archive.Apply(ctx, contextsDir, input, asItIs)
		return err
	})
	starting.Go(func() error {
		steps, err := newExecutor(runtime, &job)
		if err == nil {
			builder, err = newWorker(ctx, &job, steps)
		}
		return err
	})
	if err := starting.Wait(); err != nil {
		return err
	}
	go archutil.SupportedPlatforms(false) // which the first RUN would wait for
	return solve(ctx, &job, builder, report)
}

func writeFile(path, text string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(text), 0o644)
}
