// The part of libhdfs that pyarrow calls, over a local folder, with calls that can be made to fail.
// As on HDFS, a rename refuses an existing target, and opening a folder says "not found".
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
  int kind;
  char* name;
  time_t modified;
  int64_t size;
  short replication;
  int64_t block_size;
  char* owner;
  char* group;
  short permissions;
  time_t accessed;
} Info;

// The tests set and read these. Calls `first_failing` to `last_failing` fail, after they have taken
// effect if `loses_reply`.
char root[2048], name_node[256];
int calls, first_failing = -1, last_failing = -1, loses_reply;

static const char kUrl[] = "hdfs://127.0.0.1:9";
static const int kInternalError = 255;

#define CALL(failure, expression)                               \
  int number = __atomic_fetch_add(&calls, 1, __ATOMIC_SEQ_CST); \
  if (number < first_failing || number > last_failing) {        \
    return expression;                                          \
  }                                                             \
  if (loses_reply) (void)(expression);                          \
  errno = kInternalError;                                       \
  return failure

#define LOCAL(path) strcat(strcpy((char[4096]){0}, root), path)
#define FD (int)(intptr_t)file

static int MakeFolders(char* path, int with_last) {
  for (char* slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = 0;
    mkdir(path, 0755);
  }
  return with_last && mkdir(path, 0755) && errno != EEXIST ? -1 : 0;
}

static int Describe(Info* info, const char* path) {
  struct stat found;
  if (stat(LOCAL(path), &found)) return 0;
  *info = (Info){S_ISDIR(found.st_mode) ? 'D' : 'F', 0, found.st_mtime, found.st_size};
  info->owner = info->group = "me";
  return asprintf(&info->name, "%s%s", kUrl, path) > 0;
}

static Info* Stat(const char* path) {
  Info info;
  return Describe(&info, path) ? memcpy(malloc(sizeof info), &info, sizeof info) : 0;
}

static Info* List(const char* path, int* count) {
  struct dirent** entries;
  int found = scandir(LOCAL(path), &entries, 0, alphasort);
  if (found < 0) return 0;
  Info* infos = calloc(found, sizeof *infos);
  *count = 0;
  for (int i = 0; i < found; free(entries[i++])) {
    char child[4096];
    const char* name = entries[i]->d_name;
    snprintf(child, sizeof child, "%s/%s", path, name);
    if (strcmp(name, ".") && strcmp(name, "..")) *count += Describe(infos + *count, child);
  }
  free(entries);
  errno = 0;
  return infos;
}

static void* Open(char* path, int flags) {
  struct stat found;
  if (flags & O_WRONLY) {
    MakeFolders(path, 0);
  } else if (!stat(path, &found) && S_ISDIR(found.st_mode)) {
    errno = ENOENT;
    return 0;
  }
  int fd = open(path, O_CLOEXEC | (flags & O_WRONLY ? flags | O_CREAT | O_TRUNC : flags), 0644);
  return fd < 0 ? 0 : (void*)(intptr_t)fd;
}

static int Remove(const char* path, const struct stat* found, int kind, struct FTW* place) {
  return remove(path);
}

// libhdfs knows no cause when the name node merely answers "false".
static int Answer(int status) {
  if (status) errno = EIO;
  return status;
}

Info* hdfsGetPathInfo(void* fs, const char* path) { CALL(0, Stat(path)); }
Info* hdfsListDirectory(void* fs, const char* path, int* count) { CALL(0, List(path, count)); }
int hdfsExists(void* fs, const char* path) { CALL(-1, access(LOCAL(path), F_OK)); }
int hdfsCreateDirectory(void* fs, const char* path) { CALL(-1, MakeFolders(LOCAL(path), 1)); }
int hdfsDelete(void* fs, const char* path, int recursive) {
  CALL(-1, Answer(recursive ? nftw(LOCAL(path), Remove, 8, FTW_DEPTH) : remove(LOCAL(path))));
}
int hdfsRename(void* fs, const char* from, const char* to) {
  CALL(-1, Answer(access(LOCAL(to), F_OK) ? rename(LOCAL(from), LOCAL(to)) : -1));
}
void* hdfsOpenFile(void* fs, const char* path, int flags, int buffer, short copies, int32_t block) {
  CALL(0, Open(LOCAL(path), flags));
}
int32_t hdfsRead(void* fs, void* file, void* data, int32_t size) { CALL(-1, read(FD, data, size)); }
int32_t hdfsPread(void* fs, void* file, int64_t at, void* data, int32_t size) {
  CALL(-1, pread(FD, data, size, at));
}
int32_t hdfsWrite(void* fs, void* file, const void* data, int32_t size) {
  CALL(-1, write(FD, data, size));
}
int hdfsFlush(void* fs, void* file) { CALL(-1, 0); }
int hdfsCloseFile(void* fs, void* file) { return close(FD); }
int hdfsSeek(void* fs, void* file, int64_t at) { return lseek(FD, at, SEEK_SET) < 0 ? -1 : 0; }
int64_t hdfsTell(void* fs, void* file) { return lseek(FD, 0, SEEK_CUR); }
void hdfsFreeFileInfo(Info* infos, int count) {
  while (count) free(infos[--count].name);
  free(infos);
}
char* hdfsGetWorkingDirectory(void* fs, char* buffer, size_t size) {
  snprintf(buffer, size, "%s/user/me", kUrl);
  return buffer;
}
void hdfsBuilderSetNameNode(void* builder, const char* name) {
  snprintf(name_node, sizeof name_node, "%s", name);
}
void* hdfsNewBuilder(void) { return root; }
void* hdfsBuilderConnect(void* builder) { return root; }

#define IGNORED(name) \
  int name() { return 0; }

IGNORED(hdfsAvailable)
IGNORED(hdfsBuilderConfSetStr)
IGNORED(hdfsBuilderSetForceNewInstance)
IGNORED(hdfsBuilderSetKerbTicketCachePath)
IGNORED(hdfsBuilderSetNameNodePort)
IGNORED(hdfsBuilderSetUserName)
IGNORED(hdfsChmod)
IGNORED(hdfsChown)
IGNORED(hdfsDisconnect)
IGNORED(hdfsGetCapacity)
IGNORED(hdfsGetUsed)
