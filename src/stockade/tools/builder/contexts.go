package main

import (
	"context"
	"io/fs"
	"os"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/buildkit/source"
	"github.com/moby/buildkit/source/local"
	"github.com/tonistiigi/fsutil"
)

func localFolders() (map[string]fsutil.FS, error) {
	contexts, err := os.ReadDir(contextsDir)
	if err != nil {
		return nil, err
	}
	paths := map[string]string{"dockerfile": recipeDir}
	for _, each := range contexts {
		paths[each.Name()] = contextsDir + "/" + each.Name()
	}
	folders := map[string]fsutil.FS{}
	for name, path := range paths {
		if folders[name], err = fsutil.NewFS(path); err != nil {
			return nil, err
		}
	}
	return folders, nil
}

// contextSource is BuildKit's source of local folders, with two faults mended.
type contextSource struct{ source.Source }

// Identifier has every file read anew. BuildKit would miss an edit that keeps a file's size and time.
func (s contextSource) Identifier(scheme, ref string, attrs map[string]string, platform *pb.Platform) (source.Identifier, error) {
	id, err := s.Source.Identifier(scheme, ref, attrs, platform)
	if err == nil {
		id.(*local.LocalIdentifier).Differ = fsutil.DiffNone
	}
	return id, err
}

func (s contextSource) Resolve(ctx context.Context, id source.Identifier, sessions *session.Manager, vertex solver.Vertex) (source.SourceInstance, error) {
	instance, err := s.Source.Resolve(ctx, id, sessions, vertex)
	if name := id.(*local.LocalIdentifier).Name; err == nil && name != "dockerfile" {
		return contextInstance{instance, contextsDir + "/" + name}, nil
	}
	return instance, err
}

type contextInstance struct {
	source.SourceInstance
	folder string
}

// Snapshot sets the setuid and setgid bits again. BuildKit writes a file after it has set its mode, and in a user
// namespace a write clears them.
func (c contextInstance) Snapshot(ctx context.Context, job solver.JobContext) (cache.ImmutableRef, error) {
	snapshot, err := c.SourceInstance.Snapshot(ctx, job)
	if err != nil {
		return nil, err
	}
	mounts, release, err := mountsOf(ctx, snapshot, true)
	if err != nil {
		return nil, err
	}
	defer release()
	copied := mounts[0].Source
	return snapshot, fs.WalkDir(os.DirFS(copied), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return nil
		}
		given, err := os.Lstat(c.folder + "/" + name)
		if err != nil || given.Mode()&(fs.ModeSetuid|fs.ModeSetgid) == 0 {
			return nil
		}
		return os.Chmod(copied+"/"+name, given.Mode())
	})
}
