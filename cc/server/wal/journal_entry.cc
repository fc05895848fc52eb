#include "cc/server/wal/journal_entry.h"

#include "cc/net/protobuf.h"

namespace tf_ps {
namespace {

ShardRange DecodeShards(std::string_view message) {
  ShardRange range{0, 0};
  for (protobuf::Reader reader(message); reader.Next();) {
    (reader.field() == fields::shards::kFirst ? range.first : range.end) = reader.Varint();
  }
  return range;
}

Eviction DecodeEviction(std::string_view message) {
  Eviction eviction{};
  for (protobuf::Reader reader(message); reader.Next();) {
    if (reader.field() == fields::eviction::kRound) eviction.round = reader.Varint();
    if (reader.field() == fields::eviction::kCutoff) eviction.cutoff = reader.Fixed64();
    if (reader.field() == fields::eviction::kShards) eviction.shards = DecodeShards(reader.Bytes());
  }
  return eviction;
}

}  // namespace

EntryFields::EntryFields(std::string_view entry) {
  for (protobuf::Reader reader(entry); reader.Next();) {
    if (reader.field() == fields::entry::kMethod) {
      is_push = reader.Bytes() == "Push";
      is_piece = reader.Bytes() == "Piece";
    }
    if (reader.field() == fields::entry::kTableId) table_id = reader.Fixed64();
    if (reader.field() == fields::entry::kShards) shards = DecodeShards(reader.Bytes());
    if (reader.field() == fields::entry::kEvictions) {
      evictions.push_back(DecodeEviction(reader.Bytes()));
    }
  }
}

std::string Encode(const Eviction& eviction) {
  return protobuf::Encode([&](protobuf::Writer& writer) {
    writer.Varint(fields::eviction::kRound, eviction.round);
    writer.Fixed64(fields::eviction::kCutoff, eviction.cutoff);
    writer.String(fields::eviction::kShards, protobuf::Encode([&](protobuf::Writer& inner) {
                    inner.Varint(fields::shards::kFirst, eviction.shards.first);
                    inner.Varint(fields::shards::kEnd, eviction.shards.end);
                  }));
  });
}

}  // namespace tf_ps
