package main

import (
	"context"
	"net"

	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/control"
	"github.com/moby/buildkit/executor"
	"github.com/moby/buildkit/frontend"
	dockerfile "github.com/moby/buildkit/frontend/dockerfile/builder"
	"github.com/moby/buildkit/frontend/gateway/forwarder"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/bboltcachestorage"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/buildkit/util/db/boltutil"
	"github.com/moby/buildkit/util/grpcerrors"
	_ "github.com/moby/buildkit/util/grpcutil/encoding/proto"
	"github.com/moby/buildkit/worker"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
)

const socket = "/run/buildkit.sock"

func solve(ctx context.Context, job *Job, builder *storeWorker, report *Report) error {
	if err := makeRoom(ctx, builder); err != nil {
		return err
	}
	if err := serve(ctx, builder, job, report); err != nil {
		return err
	}
	daemon, err := client.New(ctx, "unix://"+socket)
	if err != nil {
		return err
	}
	folders, err := localFolders()
	if err != nil {
		return err
	}
	statuses, followed := make(chan *client.SolveStatus), make(chan struct{})
	go func() {
		follow(statuses, report)
		close(followed)
	}()
	request := client.SolveOpt{Frontend: "dockerfile", FrontendAttrs: job.Options, LocalMounts: folders, Internal: true}
	_, err = daemon.Solve(ctx, nil, request, statuses)
	<-followed
	report.Missing = builder.bases.missing()
	return err
}

// makeRoom keeps the cache to half of the disk, so that earlier builds never cause this one to run out of room.
func makeRoom(ctx context.Context, builder *storeWorker) error {
	var disk unix.Statfs_t
	if err := unix.Statfs(stateDir, &disk); err != nil || disk.Bfree > disk.Blocks/2 {
		return err
	}
	return builder.Prune(ctx, nil, client.PruneInfo{All: true, MaxUsedSpace: int64(disk.Blocks) * disk.Bsize / 4})
}

func serve(ctx context.Context, builder *storeWorker, job *Job, report *Report) error {
	workers := &worker.Controller{}
	if err := workers.Add(builder); err != nil {
		return err
	}
	sessions, err := session.NewManager()
	if err != nil {
		return err
	}
	keys, err := bboltcachestorage.NewStore(stateDir + "/cache.db")
	if err != nil {
		return err
	}
	history, err := boltutil.Open(tempDir+"/history.db", 0o600, nil)
	if err != nil {
		return err
	}
	exporting := exportingFrontend{forwarder.NewGatewayForwarder(workers.Infos(), dockerfile.Build), job, report}
	controller, err := control.NewController(control.Opt{
		SessionManager:   sessions,
		WorkerController: workers,
		Frontends:        map[string]frontend.Frontend{"dockerfile": exporting},
		CacheManager:     solver.NewCacheManager(ctx, "local", keys, worker.NewCacheResultStorage(workers)),
		CacheStore:       keys,
		HistoryDB:        history,
		LeaseManager:     builder.LeaseManager(),
		ContentStore:     builder.ContentStore(),
		GarbageCollect:   builder.GarbageCollect,
	})
	if err != nil {
		return err
	}
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	server := grpc.NewServer(
		grpc.UnaryInterceptor(grpcerrors.UnaryServerInterceptor), grpc.StreamInterceptor(grpcerrors.StreamServerInterceptor))
	controller.Register(server)
	go server.Serve(listener)
	return nil
}

// exportingFrontend stands in for an exporter. BuildKit's own would pack the base too.
type exportingFrontend struct {
	frontend.Frontend
	job    *Job
	report *Report
}

func (f exportingFrontend) Solve(ctx context.Context, bridge frontend.FrontendLLBBridge, steps executor.Executor,
	options map[string]string, inputs map[string]*pb.Definition, id string, sessions *session.Manager,
) (*frontend.Result, error) {
	result, err := f.Frontend.Solve(ctx, bridge, steps, options, inputs, id, sessions)
	if err != nil {
		return nil, err
	}
	return result, export(ctx, result, f.job.Stored, f.report)
}
