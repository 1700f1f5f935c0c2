// Named pipes, devices, capabilities and access control lists, which an image's files can have under Docker.

package gofer

import (
	"fmt"
	"path"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/sentry/kernel/auth"
	"gvisor.dev/gvisor/pkg/sentry/kernel/pipe"
	"gvisor.dev/gvisor/pkg/sentry/vfs"
)

var (
	InStep   bool // of a build
	Warnings int  // the descriptor of that step's output

	makingPipe sync.Mutex
	noACL      vfs.PosixACL
)

// warn writes a line that inputs/dockerfile/progress.py always shows.
func warn(name, loss string) {
	line := fmt.Appendf(nil, "BUILD WARNING: %.300q %s\n", name, loss)
	for {
		if _, err := unix.Write(Warnings, line); err != unix.EAGAIN && err != unix.EINTR {
			return
		}
		time.Sleep(time.Millisecond)
	}
}

// ownPipe stands in for a named pipe of the host's, through which no byte ever passes. A pipe in a cell's volume gets
// none, since it would seem to reach the other services.
func (i *inode) ownPipe() *pipe.VFSPipe {
	makingPipe.Lock()
	defer makingPipe.Unlock()
	if i.pipe == nil && (InStep || i.fs.iopts.UniqueID.Path == "/") {
		i.pipe = pipe.NewVFSPipe(true, pipe.DefaultPipeSize)
	}
	return i.pipe
}

// newDevice exists only in gVisor's memory, and opens only what gVisor itself imitates.
func (d *dentry) newDevice(name string, creds *auth.Credentials, opts *vfs.MknodOptions) (*dentry, error) {
	if !InStep {
		return nil, linuxerr.EPERM
	}
	fs := d.inode.fs
	warn(path.Join("/", genericDebugPathname(fs, d), name), "is a device, which lasts only until this step ends. No image keeps one.")
	device := fs.newSyntheticDentry(&createSyntheticOpts{name: name, mode: opts.Mode, kuid: creds.FilesystemKUID, kgid: creds.FilesystemKGID})
	device.inode.rdevMajor, device.inode.rdevMinor = opts.DevMajor, opts.DevMinor
	return device, nil
}

// dropCapabilities does what Linux does even when a chown changes nothing. The caller holds metadataMu.
func (d *dentry) dropCapabilities(ctx context.Context) {
	if InStep && !d.inode.isSynthetic() && d.inode.fileType() == linux.S_IFREG {
		d.removeXattrImpl(ctx, linux.XATTR_SECURITY_CAPABILITY)
		d.inode.xattrCache = xattrCache{}
	}
}

func isStepsACL(name string) bool {
	return InStep && (name == linux.XATTR_NAME_POSIX_ACL_ACCESS || name == linux.XATTR_NAME_POSIX_ACL_DEFAULT)
}

// setACL removes the list if `value` is empty. The caller holds metadataMu.
func (d *dentry) setACL(creds *auth.Credentials, name, value string) error {
	i, isDirect := d.inode.impl.(*directfsInode)
	if !isDirect || d.inode.fileType() == linux.S_IFLNK || d.inode.fileType() == linux.S_IFSOCK {
		return linuxerr.EOPNOTSUPP
	}
	given := vfs.SetXattrOptions{Name: name, Value: value}
	acl, kind, err := vfs.ACLSetXattr(creds, &given, linux.FileMode(i.mode.Load()), auth.KUID(i.uid.Load()))
	if err != nil {
		return err
	}
	// The host's kernel reads what gVisor has written, and never the step's own bytes.
	var encoded []byte
	if acl != nil {
		encoded = acl.Serialize(creds.UserNamespace.Root())
	}
	if err := unix.Fsetxattr(i.controlFD, name, encoded, 0); err != nil {
		return err
	}
	if kind == vfs.DefaultACL && acl != nil {
		warn(path.Join("/", genericDebugPathname(i.fs, d)),
			"has a default ACL. Under gVisor the umask still limits new files there, which Linux would not do.")
	}
	var status unix.Stat_t
	if err := unix.Fstat(i.controlFD, &status); err != nil {
		return err
	}
	i.mode.Store(status.Mode)
	i.acl.Store(nil)
	i.xattrCache = xattrCache{}
	return nil
}

// accessACL is nil if the file's mode alone decides what this user may do.
func (i *inode) accessACL(creds *auth.Credentials) *vfs.PosixACL {
	direct, isDirect := i.impl.(*directfsInode)
	if !isDirect || uint32(creds.FilesystemKUID) == i.uid.Load() || i.mode.Load()&linux.ModeGroupAll == 0 {
		return nil
	}
	acl := i.acl.Load()
	if acl == nil {
		acl = &noACL
		if size, _ := unix.Fgetxattr(direct.controlFD, linux.XATTR_NAME_POSIX_ACL_ACCESS, nil); size > 0 {
			encoded := make([]byte, size)
			unix.Fgetxattr(direct.controlFD, linux.XATTR_NAME_POSIX_ACL_ACCESS, encoded)
			if parsed, err := vfs.ParsePosixACL(encoded, creds.UserNamespace.Root()); err == nil && parsed != nil {
				acl = parsed
			}
		}
		i.acl.Store(acl)
	}
	if acl == &noACL {
		return nil
	}
	current := acl.Chmod(uint16(i.mode.Load() & linux.PermissionsMask))
	return &current
}
