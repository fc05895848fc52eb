#include "cc/table/error.h"
