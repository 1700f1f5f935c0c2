package main

import (
	"context"
	"os"

	"github.com/containerd/containerd/v2/core/diff/apply"
	records "github.com/containerd/containerd/v2/core/metadata"
	"github.com/containerd/containerd/v2/core/snapshots"
	contents "github.com/containerd/containerd/v2/plugins/content/local"
	"github.com/containerd/containerd/v2/plugins/diff/walking"
	"github.com/containerd/containerd/v2/plugins/snapshots/overlay"
	"github.com/containerd/platforms"
	"github.com/moby/buildkit/cache/metadata"
	snapshot "github.com/moby/buildkit/snapshot/containerd"
	"github.com/moby/buildkit/source/local"
	"github.com/moby/buildkit/util/db/boltutil"
	"github.com/moby/buildkit/util/leaseutil"
	"github.com/moby/buildkit/worker/base"
	specs "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/semaphore"
)

const (
	workerDir   = stateDir + "/worker"
	stepsAtOnce = 8
)

func newWorker(ctx context.Context, job *Job, steps *stepExecutor) (*storeWorker, error) {
	options, err := workerOptions(ctx)
	if err != nil {
		return nil, err
	}
	options.Executor = steps
	plain, err := base.NewWorker(ctx, options)
	if err != nil {
		return nil, err
	}
	folders, err := local.NewSource(local.Opt{CacheAccessor: plain.CacheMgr})
	if err != nil {
		return nil, err
	}
	bases := &baseSource{bases: job.Bases, cache: plain.CacheMgr}
	plain.SourceManager.Register(bases)
	plain.SourceManager.Register(contextSource{folders})
	return &storeWorker{plain, bases}, nil
}

// workerOptions has only the stores. BuildKit's own would make an RSA key at each start, for a proxy that is never used.
func workerOptions(ctx context.Context) (options base.WorkerOpt, err error) {
	if err = os.MkdirAll(workerDir, 0o700); err != nil {
		return
	}
	folders, err := overlay.NewSnapshotter(workerDir + "/snapshots")
	if err != nil {
		return
	}
	blobs, err := contents.NewStore(workerDir + "/content")
	if err != nil {
		return
	}
	file, err := boltutil.Open(workerDir+"/containerd.db", 0o644, nil)
	if err != nil {
		return
	}
	database := records.NewDB(file, blobs, map[string]snapshots.Snapshotter{"overlayfs": folders})
	if err = database.Init(ctx); err != nil {
		return
	}
	notes, err := metadata.NewStore(workerDir + "/metadata.db")
	content := snapshot.NewContentStore(database.ContentStore(), "buildkit")
	return base.WorkerOpt{
		ID:              "stockade",
		Root:            workerDir,
		MetadataStore:   notes,
		ContentMetadata: file,
		Snapshotter:     snapshot.NewSnapshotter("overlayfs", database.Snapshotter("overlayfs"), "buildkit", nil),
		ContentStore:    content,
		Applier:         apply.NewFileSystemApplier(content),
		Differ:          walking.NewWalkingDiff(content),
		Platforms:       []specs.Platform{platforms.Normalize(platforms.DefaultSpec())},
		LeaseManager:    leaseutil.WithNamespace(records.NewLeaseManager(database), "buildkit"),
		GarbageCollect:  database.GarbageCollect,
		ParallelismSem:  semaphore.NewWeighted(stepsAtOnce),
		MountPoolRoot:   workerDir + "/cachemounts",
	}, err
}
