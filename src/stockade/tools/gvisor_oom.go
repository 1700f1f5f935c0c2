// Set-up adds this file to gVisor's loader. It does what Linux's out-of-memory killer does in a container.

package boot

import (
	"os"
	"strconv"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/mm"
	"gvisor.dev/gvisor/pkg/sentry/usage"
)

func limitMemory(k *kernel.Kernel, spec *specs.Spec) {
	bytes, err := strconv.ParseUint(spec.Annotations["stockade.memory"], 10, 64)
	if err != nil {
		return
	}
	usage.MinimumTotalMemoryBytes, usage.MaximumTotalMemoryBytes = bytes, bytes
	k.MemoryFile().Limit(bytes, func() { killLargest(k) })
}

func killLargest(k *kernel.Kernel) {
	var victim *kernel.ThreadGroup
	var largest *mm.MemoryManager
	var most uint64
	seen := map[*mm.MemoryManager]bool{nil: true}
	for _, task := range k.RootPIDNamespace().Tasks() {
		var memory *mm.MemoryManager
		task.WithMuLocked(func(task *kernel.Task) { memory = task.MemoryManager() })
		if !seen[memory] {
			seen[memory] = true
			if size := memory.ResidentSetSize(); size > most {
				victim, largest, most = task.ThreadGroup(), memory, size
			}
		}
	}
	if victim == nil {
		return
	}
	// The engine counts these lines, and must find this one by the time that the process has gone.
	os.Stderr.WriteString("out of memory: a process is killed\n")
	victim.SendForcedSignal(kernel.SignalInfoPriv(linux.SIGKILL))
	for tries := 0; tries < 1000 && largest.ResidentSetSize() > 0; tries++ {
		time.Sleep(2 * time.Millisecond)
	}
}
