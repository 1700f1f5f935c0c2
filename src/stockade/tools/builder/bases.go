package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/client/llb/sourceresolver"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/buildkit/source"
	"github.com/moby/buildkit/source/containerimage"
	"github.com/moby/buildkit/worker/base"
	"github.com/opencontainers/go-digest"
)

const (
	imageScheme = "docker-image"
	baseKey     = "stockade.base" // in a snapshot's metadata: the digest of the image that it stands for
)

// Base is a stored image. The engine shows its files, read-only, in /bases.
type Base struct {
	Name   string          `json:"name"`
	Digest digest.Digest   `json:"digest"`
	Config json.RawMessage `json:"config"`
}

// storeWorker takes images from the job's bases, and never from a registry.
type storeWorker struct {
	*base.Worker
	bases *baseSource
}

func (w *storeWorker) ResolveSourceMetadata(ctx context.Context, op *pb.SourceOp, options sourceresolver.Opt,
	sessions *session.Manager, job solver.JobContext,
) (*sourceresolver.MetaResponse, error) {
	name, isImage := strings.CutPrefix(op.Identifier, imageScheme+"://")
	if !isImage {
		return w.Worker.ResolveSourceMetadata(ctx, op, options, sessions, job)
	}
	host := platforms.DefaultSpec()
	if options.ImageOpt != nil {
		if wanted := options.ImageOpt.Platform; wanted != nil && (wanted.OS != host.OS || wanted.Architecture != host.Architecture) {
			return nil, fmt.Errorf("%s cannot be built on this %s/%s host", platforms.Format(*wanted), host.OS, host.Architecture)
		}
	}
	found, err := w.bases.named(name)
	if err != nil {
		return nil, err
	}
	config, err := json.Marshal(map[string]any{
		"os":           host.OS,
		"architecture": host.Architecture,
		"config":       found.Config,
		"rootfs":       map[string]any{"type": "layers", "diff_ids": []digest.Digest{found.Digest}},
	})
	return &sourceresolver.MetaResponse{Op: op, Image: &sourceresolver.ResolveImageResponse{Digest: found.Digest, Config: config}}, err
}

type baseSource struct {
	bases  []Base
	cache  cache.Accessor
	mutex  sync.Mutex
	absent []string
}

func (s *baseSource) named(name string) (Base, error) {
	for _, each := range s.bases {
		if spelled(each.Name) == spelled(name) {
			return each, nil
		}
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.absent = append(s.absent, name)
	return Base{}, fmt.Errorf("the image %s was not given", name)
}

func (s *baseSource) missing() []string {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return slices.Compact(slices.Sorted(slices.Values(s.absent)))
}

// spelled gives one spelling for the many that an image's name has.
func spelled(name string) string {
	if named, err := reference.ParseDockerRef(name); err == nil {
		return named.String()
	}
	return name
}

func (s *baseSource) Schemes() []string { return []string{imageScheme} }

func (s *baseSource) Identifier(_, name string, _ map[string]string, _ *pb.Platform) (source.Identifier, error) {
	return containerimage.NewImageIdentifier(name)
}

func (s *baseSource) Resolve(_ context.Context, id source.Identifier, _ *session.Manager, _ solver.Vertex) (source.SourceInstance, error) {
	wanted := id.(*containerimage.ImageIdentifier).Reference
	if slices.ContainsFunc(s.bases, func(each Base) bool { return each.Digest == wanted.Digest() }) {
		return baseInstance{wanted.Digest(), s.cache}, nil
	}
	found, err := s.named(wanted.String())
	return baseInstance{found.Digest, s.cache}, err
}

type baseInstance struct {
	digest digest.Digest
	cache  cache.Accessor
}

func (b baseInstance) CacheKey(context.Context, solver.JobContext, int) (string, string, solver.CacheOpts, bool, error) {
	return b.digest.String(), b.digest.String(), nil, true, nil
}

// Snapshot copies nothing: the snapshot's folder is a link to the base, which the kernel follows when it mounts it.
func (b baseInstance) Snapshot(ctx context.Context, _ solver.JobContext) (cache.ImmutableRef, error) {
	empty, err := b.cache.New(ctx, nil, nil, cache.CachePolicyRetain)
	if err != nil {
		return nil, err
	}
	mounts, release, err := mountsOf(ctx, empty, false)
	if err != nil {
		return nil, err
	}
	defer release()
	if err := os.Remove(mounts[0].Source); err != nil {
		return nil, err
	}
	if err := os.Symlink("/bases/"+b.digest.Encoded(), mounts[0].Source); err != nil {
		return nil, err
	}
	snapshot, err := empty.Commit(ctx)
	if err != nil {
		return nil, err
	}
	if err := snapshot.Finalize(ctx); err != nil {
		return nil, err
	}
	return snapshot, snapshot.SetString(baseKey, b.digest.String(), "")
}
