// Set-up adds this file to gVisor's allocator, which otherwise grows until the host kills the whole sandbox.

package pgalloc

import (
	"sync/atomic"
	"time"
)

const (
	bytesBetweenLooks = 2 << 20
	// Long enough for freed pages to go back to the host, and to slow a greedy process until its kill arrives.
	pause = 20 * time.Millisecond
)

type memoryLimit struct {
	file     *MemoryFile
	bytes    uint64
	unseen   atomic.Uint64
	exceeded chan struct{}
}

var limit *memoryLimit

// Limit has relieve called whenever the file holds more than bytes. Call it before any application runs.
func (f *MemoryFile) Limit(bytes uint64, relieve func()) {
	limit = &memoryLimit{file: f, bytes: bytes, exceeded: make(chan struct{}, 1)}
	go func() {
		for range limit.exceeded {
			for tries := 0; tries < 100 && f.isReleasing(); tries++ {
				time.Sleep(time.Millisecond)
			}
			if limit.isExceeded() {
				relieve()
			}
		}
	}()
}

func (f *MemoryFile) isReleasing() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.haveWaste
}

func (l *memoryLimit) isExceeded() bool {
	used, err := l.file.TotalUsage()
	return err == nil && used > l.bytes
}

// The caller holds its address space's lock, which relieve needs, so this waits only for a while.
func (f *MemoryFile) mindLimit(length uint64) {
	if limit == nil || limit.file != f || limit.unseen.Add(length) < bytesBetweenLooks {
		return
	}
	limit.unseen.Store(0)
	if limit.isExceeded() {
		select {
		case limit.exceeded <- struct{}{}:
		default:
		}
		time.Sleep(pause)
	}
}
