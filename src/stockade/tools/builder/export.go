package main

import (
	"bufio"
	"context"
	"io"
	"os"
	"slices"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/exporter/containerimage/exptypes"
	"github.com/moby/buildkit/frontend"
	"github.com/moby/buildkit/util/overlay"
	"github.com/moby/buildkit/worker"
)

type Layer struct {
	ID    string `json:"id"`
	Bytes int64  `json:"bytes"` // zero if it was not sent
}

// export writes each layer that the store lacks, as a tar.
func export(ctx context.Context, result *frontend.Result, stored []string, report *Report) error {
	chain, err := layerChain(ctx, result)
	if err != nil {
		return err
	}
	defer chain.Release(ctx)
	output := bufio.NewWriterSize(os.Stdout, 1<<20)
	report.Image = result.Metadata[exptypes.ExporterImageConfigKey]
	for _, layer := range chain {
		if image := layer.GetString(baseKey); image != "" {
			report.Base = image
			continue
		}
		var written counter
		if !slices.Contains(stored, layer.ID()) {
			if err := writeChanges(ctx, io.MultiWriter(output, &written), layer); err != nil {
				return err
			}
		}
		report.Layers = append(report.Layers, Layer{layer.ID(), int64(written)})
	}
	return output.Flush()
}

type counter int64

func (c *counter) Write(data []byte) (int, error) {
	*c += counter(len(data))
	return len(data), nil
}

func layerChain(ctx context.Context, result *frontend.Result) (cache.RefList, error) {
	if result.Ref == nil {
		return nil, nil
	}
	built, err := result.Ref.Result(ctx)
	if err != nil {
		return nil, err
	}
	top := built.Sys().(*worker.WorkerRef).ImmutableRef
	if top == nil {
		return nil, nil
	}
	// Until then a later build may take the snapshot back and write to it.
	if err := top.Finalize(ctx); err != nil {
		return nil, err
	}
	return top.LayerChain(), nil
}

// writeChanges writes the snapshot's own folder.
func writeChanges(ctx context.Context, output io.Writer, layer cache.ImmutableRef) error {
	upper, release, err := mountsOf(ctx, layer, true)
	if err != nil {
		return err
	}
	defer release()
	if upper[0].Type != "overlay" {
		return writeLayer(output, upper[0].Source)
	}
	folders, err := overlay.GetOverlayLayers(upper[0])
	if err != nil {
		return err
	}
	return writeLayer(output, folders[len(folders)-1])
}

func mountsOf(ctx context.Context, snapshot cache.Mountable, readOnly bool) ([]mount.Mount, func() error, error) {
	mountable, err := snapshot.Mount(ctx, readOnly, nil)
	if err != nil {
		return nil, nil, err
	}
	return mountable.Mount()
}
