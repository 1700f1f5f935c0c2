"""What set-up changes in the pinned gVisor's source.

Without these, root's nmap quits, scapy hears no answer, tcpdump ignores its filter, the trace loses commands,
supervisord never starts, one greedy process ends its whole service, and a build loses pipes and access control lists.
None changes what a cell's gVisor may ask of the host. A build's may also set capabilities and make named pipes, among
the build's own files.
When a pin moves, delete each one that gVisor has taken up.
"""

from dataclasses import dataclass
from pathlib import Path

from stockade.errors import HostError

_NETSTACK = "pkg/sentry/socket/netstack"
_PACKET = "pkg/tcpip/transport/packet"
_SINK = "pkg/sentry/seccheck/sinks/remote"
_GOFER = "pkg/sentry/fsimpl/gofer"
_COMMAND = "runsc/cmd/sentry/sentrycmd"
_FILTER = "runsc/boot/filter/config"
_SYSTRAP = "pkg/sentry/platform/systrap"
_ALLOCATOR = "pkg/sentry/pgalloc"
_LOADER = "runsc/boot"
NEW_FILES = {
    f"{folder}/{name}": Path(__file__).with_name(name).read_text()
    for folder, name in (
        (_PACKET, "gvisor_filter.go"),
        (_SINK, "gvisor_trace.go"),
        (_NETSTACK, "gvisor_resolver.go"),
        (_ALLOCATOR, "gvisor_memory.go"),
        (_LOADER, "gvisor_oom.go"),
        (_COMMAND, "gvisor_step.go"),
        (_GOFER, "gvisor_files.go"),
        (_SYSTRAP, "gvisor_spin.go"),
    )
}
REVISION = 6  # it ends the version's name, so raise it with any change here


@dataclass(frozen=True)
class Fix:
    purpose: str
    file: str
    old: str
    new: str


def _ahead(purpose: str, file: str, old: str, added: str) -> Fix:
    return Fix(purpose, file, old, added + old)


FIXES = (
    Fix(
        "SIOCGIFADDR gives the address's family",
        f"{_NETSTACK}/netstack.go",
        "copy(ifr.Data[4:8], addr.Addr)\n",
        "clear(ifr.Data[:16])\n"
        "hostarch.ByteOrder.PutUint16(ifr.Data[:], linux.AF_INET)\n"
        "copy(ifr.Data[4:8], addr.Addr)\n",
    ),
    Fix(
        "an Ethernet link has IFF_BROADCAST, by which nmap knows to use ARP",
        f"{_NETSTACK}/netstack.go",
        "return nicStateFlagsToLinux(info.Flags), nil\n",
        "if toLinuxARPHardwareType(info.ARPHardwareType) == linux.ARPHRD_ETHER {\n"
        "return nicStateFlagsToLinux(info.Flags) | linux.IFF_BROADCAST, nil\n"
        "}\n"
        "return nicStateFlagsToLinux(info.Flags), nil\n",
    ),
    Fix(
        "SIOCGIFBRDADDR, which that flag invites, gives 0.0.0.0 and not what the buffer held",
        f"{_NETSTACK}/netstack.go",
        "case linux.SIOCGIFBRDADDR:\n\t\t// Gets the broadcast address of a device.\n",
        "case linux.SIOCGIFBRDADDR:\nclear(ifr.Data[:16])\nhostarch.ByteOrder.PutUint16(ifr.Data[:], linux.AF_INET)\n",
    ),
    Fix(
        "a whole frame can be sent with no second copy of its destination",
        "pkg/sentry/socket/socket.go",
        "a.HardwareAddrLen != header.EthernetAddressSize {\n",
        "(a.HardwareAddrLen != 0 && a.HardwareAddrLen != header.EthernetAddressSize) {\n",
    ),
    Fix(
        "a packet socket's name holds its link's hardware address",
        f"{_PACKET}/endpoint.go",
        "\tep.mu.RLock()\n\tdefer ep.mu.RUnlock()\n\n\treturn tcpip.FullAddress{\n",
        "links := ep.stack.NICInfo()\nep.mu.RLock()\ndefer ep.mu.RUnlock()\n"
        "return tcpip.FullAddress{\nLinkAddr: links[ep.boundNIC].LinkAddress,\n",
    ),
    Fix(
        "a packet socket's name says that its frames are Ethernet, by which scapy reads them",
        "pkg/sentry/socket/socket.go",
        "out.HardwareAddrLen = header.EthernetAddressSize\n",
        "out.HardwareAddrLen = header.EthernetAddressSize\nout.ARPHardwareType = linux.ARPHRD_ETHER\n",
    ),
    Fix(
        "a route ends with its table, since nmap never reads the last attribute and needs the others",
        "pkg/sentry/socket/netlink/route/protocol.go",
        "m.PutAttr(linux.RTA_GATEWAY, primitive.AsByteSlice(rt.GatewayAddr))\n\t}\n",
        "m.PutAttr(linux.RTA_GATEWAY, primitive.AsByteSlice(rt.GatewayAddr))\n}\n"
        "m.PutAttr(linux.RTA_TABLE, primitive.AllocateUint32(linux.RT_TABLE_MAIN))\n",
    ),
    Fix(
        "a listed route to a neighbour names its source address, which scapy 2.6 sends from",
        "pkg/sentry/socket/netlink/route/protocol.go",
        "rt.OutputInterface != 0 && (!ms.Multi || ",
        "rt.OutputInterface != 0 && (len(rt.GatewayAddr) == 0 || !ms.Multi || ",
    ),
    Fix(
        "a packet socket can hold a filter",
        f"{_PACKET}/endpoint.go",
        "type endpoint struct {\n",
        "type endpoint struct {\nfilter atomic.Value\n",
    ),
    Fix("its file knows that type", f"{_PACKET}/endpoint.go", '\t"math"\n', '"math"\n"sync/atomic"\n'),
    Fix(
        "it gets only what the filter passes",
        f"{_PACKET}/endpoint.go",
        "\tep.packetMmapMu.RLock()\n\tif ep.packetMMapEp != nil {\n\t\tif handled",
        "if !ep.passes(nicID, netProto, pkt) {\nreturn\n}\n"
        "ep.packetMmapMu.RLock()\nif ep.packetMMapEp != nil {\nif handled",
    ),
    Fix(
        "SO_ATTACH_FILTER sets that filter",
        f"{_NETSTACK}/netstack.go",
        "\tcase linux.SO_ATTACH_FILTER:\n",
        """case linux.SO_ATTACH_FILTER:
        if filtered, ok := ep.(interface{ SetFilter([]linux.BPFInstruction) bool }); ok {
            if len(optVal) != 16 || hostarch.ByteOrder.Uint16(optVal)-1 >= 4096 {
                return syserr.ErrInvalidArgument
            }
            program := make([]linux.BPFInstruction, hostarch.ByteOrder.Uint16(optVal))
            address := hostarch.Addr(hostarch.ByteOrder.Uint64(optVal[8:]))
            if _, err := linux.CopyBPFInstructionSliceIn(t, address, program); err != nil {
                return syserr.FromError(err)
            }
            if !filtered.SetFilter(program) {
                return syserr.ErrInvalidArgument
            }
            return nil
        }
        """,
    ),
    Fix(
        "SO_DETACH_FILTER removes it",
        f"{_NETSTACK}/netstack.go",
        "\tcase linux.SO_DETACH_FILTER:\n",
        """case linux.SO_DETACH_FILTER:
        if filtered, ok := ep.(interface{ SetFilter([]linux.BPFInstruction) bool }); ok {
            filtered.SetFilter(nil)
        }
        """,
    ),
    Fix(
        "a trace record whose text is not UTF-8 is sent escaped, or else is counted as dropped",
        f"{_SINK}/remote.go",
        '\tif err != nil {\n\t\tlog.Debugf("Marshal(%+v): %v", msg, err)\n',
        "if err != nil {\nout, err = marshalEscaped(msg)\n}\nif err != nil {\nr.droppedCount.Add(1)\n",
    ),
    Fix(
        "gVisor knows when it runs a build's step",
        f"{_COMMAND}/boot.go",
        "\tspecutils.LogSpecDebug(spec, conf.OCISeccomp)\n",
        "specutils.LogSpecDebug(spec, conf.OCISeccomp)\nb.prepareStep(spec)\n",
    ),
    Fix(
        "a step with CAP_SETFCAP can write a file's capabilities",
        f"{_GOFER}/gofer.go",
        '\t// Do not allow writes to the "security" namespace on the host filesystem.\n',
        """if InStep && ats.MayWrite() && name == linux.XATTR_SECURITY_CAPABILITY {
            if !creds.HasRootCapability(linux.CAP_SETFCAP) {
                return linuxerr.EPERM
            }
            return nil
        }
        """,
    ),
    _ahead(
        "a chown in a step always clears them",
        f"{_GOFER}/gofer.go",
        "\tif opts.ClearPrivs {\n",
        "if opts.ClearPrivs {\nd.dropCapabilities(ctx)\n}\n",
    ),
    Fix(
        "a step's named pipe is made on the disk",
        f"{_GOFER}/directfs_inode.go",
        "\tcase linux.S_IFREG:\n\tcase linux.S_IFCHR:\n",
        "case linux.S_IFREG:\ncase linux.S_IFIFO:\nif !InStep {\nreturn nil, unix.EPERM\n}\ncase linux.S_IFCHR:\n",
    ),
    _ahead(
        "the system call filter knows of that",
        f"{_FILTER}/config.go",
        "// Options are seccomp filter related options.\n",
        "var MakesPipes bool\n\n",
    ),
    Fix(
        "it lets a step's gVisor do so",
        f"{_FILTER}/config.go",
        "\tif opt.NVProxy {\n\t\ts.Merge(",
        """if MakesPipes {
            isPipe := seccomp.MaskedEqual(unix.S_IFMT, unix.S_IFIFO)
            s.Add(unix.SYS_MKNODAT, seccomp.PerArg{seccomp.NonNegativeFD{}, seccomp.AnyValue{}, isPipe})
        }
        if opt.NVProxy {
        s.Merge(""",
    ),
    Fix(
        "an image's named pipe opens, as a pipe inside the sandbox",
        f"{_GOFER}/filesystem.go",
        "\t\tif d.inode.fs.opts.disableFifoOpen {\n",
        """if own := d.inode.ownPipe(); own != nil {
            return own.Open(ctx, mnt, &d.vfsd, opts.Flags, &d.inode.locks)
        }
        if d.inode.fs.opts.disableFifoOpen {
        """,
    ),
    Fix(
        "a step can run mknod",
        f"{_GOFER}/filesystem.go",
        "\t\t}\n\t\t// Retain error from gofer if synthetic",
        "case linux.S_IFCHR, linux.S_IFBLK:\nreturn parent.newDevice(name, creds, &opts)\n}\n//",
    ),
    Fix(
        "such a device can lie in memory",
        f"{_GOFER}/directory.go",
        "\tcase linux.S_IFDIR:\n\t\t// Nothing else",
        "case linux.S_IFDIR, linux.S_IFCHR, linux.S_IFBLK:\n//",
    ),
    Fix(
        "a file remembers its access control list",
        f"{_GOFER}/gofer.go",
        "type inode struct {\n",
        "type inode struct {\nacl atomic.Pointer[vfs.PosixACL]\n",
    ),
    Fix(
        "that list is obeyed",
        f"{_GOFER}/gofer.go",
        "\treturn vfs.GenericCheckPermissions(creds, ats, linux.FileMode(d.inode.mode.Load()), nil,",
        "return vfs.GenericCheckPermissions(creds, ats, linux.FileMode(d.inode.mode.Load()), d.inode.accessACL(creds),",
    ),
    _ahead(
        "a step can run getfacl",
        f"{_GOFER}/gofer.go",
        "\tif err := d.checkXattrPermissions(creds, opts.Name, vfs.MayRead)",
        "if isStepsACL(opts.Name) {\nreturn d.getXattrImpl(ctx, opts)\n}\n",
    ),
    _ahead(
        "a step can run setfacl",
        f"{_GOFER}/gofer.go",
        "\tif err := d.checkXattrPermissions(creds, opts.Name, vfs.MayWrite)",
        "if isStepsACL(opts.Name) {\nreturn d.setACL(creds, opts.Name, opts.Value)\n}\n",
    ),
    _ahead(
        "a step can remove such a list",
        f"{_GOFER}/gofer.go",
        "\tif err := d.checkXattrPermissions(creds, name, vfs.MayWrite)",
        'if isStepsACL(name) {\nreturn d.setACL(creds, name, "")\n}\n',
    ),
    Fix(
        "a step's lone thread spins for longer",
        f"{_SYSTRAP}/shared_context.go",
        "\thandshakeTimeout = max(1, freq*handshakeTimeoutNS/nsPerSec)\n",
        "handshakeTimeout = max(1, freq*handshakeTimeoutNS/nsPerSec)\nprepareSpinning(freq)\n",
    ),
    Fix(
        "a thread knows whether it spins in this turn",
        f"{_SYSTRAP}/shared_context.go",
        "type sharedContext struct {\n",
        "type sharedContext struct {\nspins bool\n",
    ),
    Fix(
        "that is decided as the turn begins",
        f"{_SYSTRAP}/context_queue.go",
        "\tfastpath.recordActivity()\n\n\tq.setFastPathDisabled(",
        "if ctx.spins = ctx.maySpin(); !ctx.spins {\nfastpath.recordActivity()\n}\n"
        "q.setFastPathDisabled(!ctx.spins && ",
    ),
    _ahead(
        "gVisor spins too",
        f"{_SYSTRAP}/subprocess.go",
        "\tfor curState := ctx.state(); ",
        "slowPath = ctx.spins && ctx.spin()\n",
    ),
    Fix(
        "the spinning stops on a busy host",
        f"{_SYSTRAP}/subprocess.go",
        "\tctx.recordLatency()\n",
        "if ctx.spins {\nctx.judgeTurn()\n} else {\nctx.recordLatency()\n}\n",
    ),
    Fix(
        "a sandbox knows how much memory it may use",
        f"{_LOADER}/loader.go",
        "\t// Create a watchdog.\n",
        "limitMemory(l.k, args.Spec)\n",
    ),
    Fix(
        "an allocation past that limit gets the largest process killed",
        f"{_ALLOCATOR}/pgalloc.go",
        "\tfr, err := f.findAllocatableAndMarkUsed(&alloc)\n",
        "f.mindLimit(length)\nfr, err := f.findAllocatableAndMarkUsed(&alloc)\n",
    ),
    Fix(
        "a user can open /proc/PID/fd of their own other processes, such as /proc/1/fd/1",
        "pkg/sentry/fsimpl/proc/task_fds.go",
        "\t\tif i.task.ThreadGroup() == t.ThreadGroup() {\n",
        "if i.task.ThreadGroup() == t.ThreadGroup() || kernel.ContextCanTrace(ctx, i.task, false) {\n",
    ),
    Fix(
        "a socket or a named pipe can have a second name, without which supervisord never starts",
        f"{_GOFER}/filesystem.go",
        "\t\t\treturn nil, linuxerr.EOPNOTSUPP\n\t\t}\n\t\treturn parent.link(",
        """if _, _, err := fs.stepLocked(ctx, resolvingPathFull(rp), parent, false, ds); err == nil {
                return nil, linuxerr.EEXIST
            } else if !linuxerr.Equals(linuxerr.ENOENT, err) {
                return nil, err
            }
            d.inode.refs.IncRef()
            twin := &dentry{inode: d.inode}
            twin.refs.Store(1)
            twin.init()
            return twin, nil
        }
        return parent.link(""",
    ),
    Fix(
        "it begins with one name, and not with a folder's two",
        f"{_GOFER}/directory.go",
        "\tchild.inode.init(nil /* impl */)\n",
        "if !child.isDir() {\nchild.inode.nlink.Store(1)\n}\nchild.inode.init(nil)\n",
    ),
    Fix(
        "PID 1 adopts the orphans of an init that was started again, where gVisor would end the whole service",
        "pkg/sentry/kernel/task_exit.go",
        "\t\t\t\treturn target\n\t\t\t}\n\t\t}\n\t}\n",
        """return target
        }}}
        if init := t.tg.pidns.tasks[initTID]; init != nil {
            return init.tg.anyNonExitingTaskLocked()
        }
        """,
    ),
    Fix(
        "a socket remembers that it asked Docker's resolver",
        f"{_NETSTACK}/netstack.go",
        "type sock struct {\n",
        "type sock struct {\nasksDockersResolver flag\n",
    ),
    Fix(
        "a connection to that resolver goes to the gateway",
        f"{_NETSTACK}/netstack.go",
        "\t// Always return right away in the non-blocking case.\n",
        "addr = s.toResolver(addr)\n",
    ),
    Fix(
        "a datagram does too",
        f"{_NETSTACK}/netstack.go",
        "addrBuf = s.mapFamily(addrBuf, family)\n",
        "addrBuf = s.toResolver(s.mapFamily(addrBuf, family))\n",
    ),
    Fix(
        "the answer comes from where the question went",
        f"{_NETSTACK}/netstack.go",
        "socket.ConvertAddress(s.family, res.RemoteAddr)\n",
        "socket.ConvertAddress(s.family, s.fromResolver(res.RemoteAddr))\n",
    ),
)


def apply_fixes(source: Path) -> None:
    """`source` is a writable copy of gVisor's module."""
    for name, text in NEW_FILES.items():
        (source / name).write_text(text)
    for fix in FIXES:
        text = (source / fix.file).read_text()
        if text.count(fix.old) != 1:
            raise HostError(
                f"gVisor's {fix.file} no longer takes the fix by which {fix.purpose}.",
                f"The pin has moved: bring {__name__} up to date.",
            )
        (source / fix.file).write_text(text.replace(fix.old, fix.new))
