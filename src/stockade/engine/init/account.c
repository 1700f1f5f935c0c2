/* Turns "user", "uid" or "user:group" into ids, from the container's own files, as Docker does. */
#include "init.h"
#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>

static long as_number(const char *text) {
  char *end;
  long value = strtol(text, &end, 10);
  return *text >= '0' && *text <= '9' && !*end && value < INT32_MAX ? value : -1;
}

/* A pipe or a device in its place would hold every worker up, before it can be cancelled. */
static FILE *open_table(const char *path) {
  struct stat status;
  int file = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
  if (file < 0) return NULL;
  if (!fstat(file, &status) && S_ISREG(status.st_mode)) return fdopen(file, "r");
  close(file);
  return NULL;
}

void find_account(char *user, struct account *account) {
  char *group = strchr(user, ':'), *name = NULL;
  if (group) *group++ = 0;
  if (group && !*group) group = NULL;
  long uid = *user ? as_number(user) : 0, gid = group ? as_number(group) : -1;
  account->gid = account->group_count = 0;
  account->home = "/";

  FILE *file = open_table("/etc/passwd");
  for (struct passwd *entry; file && !name && (entry = fgetpwent(file));) {
    if (uid >= 0 ? entry->pw_uid != uid : strcmp(entry->pw_name, user)) continue;
    uid = entry->pw_uid;
    account->gid = entry->pw_gid;
    account->home = strdup(entry->pw_dir);
    name = strdup(entry->pw_name);
  }
  if (file) fclose(file);
  if (uid < 0 && strcmp(user, "root")) fail("user", ENOENT);
  account->uid = uid < 0 ? 0 : uid;

  file = open_table("/etc/group");
  for (struct group *entry; file && (entry = fgetgrent(file));) {
    if (group && gid < 0 && !strcmp(entry->gr_name, group)) gid = entry->gr_gid;
    for (char **member = entry->gr_mem; name && !group && *member; member++)
      if (!strcmp(*member, name) && account->group_count < MAX_GROUPS - 1)
        account->groups[account->group_count++] = entry->gr_gid;
  }
  if (file) fclose(file);
  if (group && gid < 0) fail("user", ENOENT);
  if (group) account->gid = gid;
  account->groups[account->group_count++] = account->gid;
}

/* A worker that moves a file stays root underneath, so that the user whose rights it borrows cannot signal it. */
int assume(const struct account *account, int for_good) {
  uid_t uid = account->uid, kept_uid = for_good ? uid : 0;
  gid_t gid = account->gid, kept_gid = for_good ? gid : 0;
  return setgroups(account->group_count, account->groups) || setresgid(kept_gid, gid, kept_gid) ||
         setresuid(kept_uid, uid, kept_uid);
}
