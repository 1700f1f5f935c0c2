package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/mount"
	containerd "github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/continuity/fs"
	"github.com/moby/buildkit/executor"
	"github.com/moby/buildkit/executor/oci"
	resources "github.com/moby/buildkit/executor/resources/types"
	gateway "github.com/moby/buildkit/frontend/gateway/pb"
	"github.com/moby/buildkit/identity"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/sys/user"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

const (
	filesDir  = "/run/files"
	hostsFile = "/run/hosts"
	hostname  = "buildkitsandbox"
)

// stepExecutor runs each RUN under runsc or runc. The jail's cgroup sets the limits, so a step gets none of its own.
type stepExecutor struct {
	runtime []string
	job     *Job
	network *stepNetwork
}

func newExecutor(runtime []string, job *Job) (*stepExecutor, error) {
	for path, text := range job.Files {
		if err := writeFile(filesDir+path, text); err != nil {
			return nil, err
		}
	}
	if err := writeFile(hostsFile, "127.0.0.1\tlocalhost "+hostname+"\n::1\tlocalhost ip6-localhost ip6-loopback\n"); err != nil {
		return nil, err
	}
	// runc wants to see one.
	if err := unix.Mount("cgroup2", "/sys/fs/cgroup", "cgroup2", unix.MS_RDONLY, ""); err != nil {
		return nil, fmt.Errorf("mounting cgroup2: %w", err)
	}
	network, err := newStepNetwork()
	return &stepExecutor{runtime, job, network}, err
}

func (e *stepExecutor) Exec(context.Context, string, executor.ProcessInfo) error {
	return errors.ErrUnsupported
}

func (e *stepExecutor) Run(ctx context.Context, _ string, root executor.Mount, mounts []executor.Mount,
	process executor.ProcessInfo, started chan<- struct{},
) (resources.Recorder, error) {
	if started != nil {
		close(started)
	}
	id, meta := identity.NewID(), process.Meta
	bundle := "/run/steps/" + id
	rootDir := bundle + "/root"
	if err := os.MkdirAll(rootDir, 0o755); err != nil {
		return nil, err
	}
	mountable, err := root.Src.Mount(ctx, false)
	if err != nil {
		return nil, err
	}
	rootMounts, release, err := mountable.Mount()
	if err != nil {
		return nil, err
	}
	defer release()
	for number := range rootMounts {
		defer neverSync(&rootMounts[number])()
	}
	if err := mount.All(rootMounts, rootDir); err != nil {
		return nil, err
	}
	defer unix.Unmount(rootDir, unix.MNT_DETACH)
	defer executor.MountStubsCleaner(context.WithoutCancel(ctx), rootDir, mounts, meta.RemoveMountStubsRecursive)()
	var given []executor.Mount
	for path := range e.job.Files {
		given = append(given, executor.Mount{Dest: path})
	}
	defer executor.MountStubsCleaner(context.WithoutCancel(ctx), rootDir, given, true)()

	uid, gid, groups, err := oci.GetUser(rootDir, meta.User)
	if err != nil {
		return nil, err
	}
	directory, err := fs.RootPath(rootDir, meta.Cwd)
	if err != nil {
		return nil, err
	}
	if err := user.MkdirAllAndChown(directory, 0o755, int(uid), int(gid), user.WithOnlyNew); err != nil {
		return nil, err
	}
	namespace, err := e.network.newNamespace(bundle+"/network", meta.NetMode != pb.NetMode_NONE)
	if err != nil {
		return nil, fmt.Errorf("making the step's network: %w", err)
	}
	defer namespace.Close()
	meta.Env, meta.Hostname = slices.Concat(e.job.Environment, meta.Env), hostname
	spec, cleanUp, err := oci.GenerateSpec(ctx, meta, mounts, id, "/etc/resolv.conf", hostsFile, namespace, "",
		oci.ProcessSandbox, nil, "", false, "", nil, oci.WithUIDGID(uid, gid, groups), e.withDevices())
	if err != nil {
		return nil, err
	}
	defer cleanUp()
	spec.Root = &specs.Root{Path: rootDir, Readonly: root.Readonly || meta.ReadonlyRootFS}
	e.adapt(spec)
	for number, each := range spec.Mounts {
		if each.Type == "overlay" { // which gVisor cannot mount by itself
			point := fmt.Sprint(bundle, "/mount-", number)
			overlay := mount.Mount{Type: each.Type, Source: each.Source, Options: each.Options}
			if err := errors.Join(os.Mkdir(point, 0o755), overlay.Mount(point)); err != nil {
				return nil, err
			}
			defer unix.Unmount(point, unix.MNT_DETACH)
			writable := slices.ContainsFunc(each.Options, func(option string) bool { return strings.HasPrefix(option, "upperdir=") })
			spec.Mounts[number] = bind(point, each.Destination, writable)
		}
	}
	config, err := json.Marshal(spec)
	if err != nil {
		return nil, err
	}
	if err := os.WriteFile(bundle+"/config.json", config, 0o600); err != nil {
		return nil, err
	}
	return nil, e.execute(ctx, id, bundle, process)
}

// neverSync spares a wait for the disk each time that a step first changes a file. A cache is kept only once all of it
// is written. The result removes the mark with which overlayfs would refuse to mount the folder again.
func neverSync(root *mount.Mount) func() {
	for _, option := range root.Options {
		if work, found := strings.CutPrefix(option, "workdir="); found {
			root.Options = slices.Concat(root.Options, []string{"volatile"})
			return func() { os.RemoveAll(work + "/work/incompat") }
		}
	}
	return func() {}
}

func (e *stepExecutor) isGVisor() bool { return filepath.Base(e.runtime[0]) == "runsc" }

// withDevices leaves a step CAP_MKNOD only under gVisor, where its devices are not the host kernel's.
func (e *stepExecutor) withDevices() containerd.SpecOpts {
	if e.isGVisor() {
		return containerd.Compose()
	}
	return containerd.WithDroppedCapabilities([]string{"CAP_MKNOD"})
}

func (e *stepExecutor) adapt(spec *specs.Spec) {
	spec.Linux.CgroupsPath, spec.Linux.Resources = "", nil
	spec.Process.Rlimits = []specs.POSIXRlimit{openFiles()}
	spec.Mounts = slices.DeleteFunc(spec.Mounts, func(each specs.Mount) bool { return each.Type == "cgroup" })
	for _, path := range slices.Sorted(maps.Keys(e.job.Files)) {
		spec.Mounts = append(spec.Mounts, bind(filesDir+path, path, false))
	}
	if !e.isGVisor() {
		spec.Linux.MaskedPaths = append(spec.Linux.MaskedPaths, "/proc/kallsyms", "/sys/devices/virtual/block", "/sys/devices/virtual/dmi")
		spec.Linux.Sysctl = map[string]string{"net.ipv4.ip_unprivileged_port_start": "0"}
		return
	}
	// See tools/gvisor_step.go.
	spec.Annotations = map[string]string{"stockade.step": "true", "stockade.spin": fmt.Sprint(e.job.Processors >= 2)}
	// gVisor puts memory over an empty /tmp, and what the step wrote there would be lost. It leaves /tmp alone if any
	// mount names it, and skips a mount whose type it does not know.
	if !slices.ContainsFunc(spec.Mounts, func(each specs.Mount) bool { return filepath.Clean(each.Destination) == "/tmp" }) {
		spec.Mounts = append(spec.Mounts, specs.Mount{Destination: "/tmp", Type: "unchanged", Source: "unchanged"})
	}
}

func openFiles() specs.POSIXRlimit {
	var limit unix.Rlimit
	unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return specs.POSIXRlimit{Type: "RLIMIT_NOFILE", Soft: limit.Max, Hard: limit.Max}
}

func bind(source, target string, writable bool) specs.Mount {
	access := map[bool]string{false: "ro", true: "rw"}[writable]
	return specs.Mount{Destination: target, Type: "bind", Source: source, Options: []string{"rbind", "nodev", access}}
}

func (e *stepExecutor) execute(ctx context.Context, id, bundle string, process executor.ProcessInfo) error {
	runtime := slices.Concat(e.runtime, []string{"--root=/run/runtime"})
	command := exec.CommandContext(ctx, runtime[0], slices.Concat(runtime[1:], []string{"run", "--bundle", bundle, id})...)
	command.Stdout, command.Stderr, command.WaitDelay = process.Stdout, process.Stderr, 5*time.Second
	command.Cancel = exec.Command(runtime[0], slices.Concat(runtime[1:], []string{"kill", id, "KILL"})...).Run
	err := command.Run()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return &gateway.ExitError{ExitCode: uint32(exit.ExitCode())}
	}
	return err
}
