#include <isograd/checkpoint.h>
#include <torch/optim/adam.h>

#include <cstring>
#include <fstream>
#include <random>

#include "base/settings.h"
#include "base/text.h"
#include "checkpoint/export.h"
#include "checkpoint/folder.h"
#include "checkpoint/json.h"
#include "checkpoint/trainer.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

namespace fs = std::filesystem;
using checkpoint::checksum_of;
using checkpoint::Json;
using ::testing::AllOf;
using ::testing::HasSubstr;

std::string read_file(const fs::path& path) {
  const auto file = checkpoint::File::open(path);
  return file.read(0, file.size());
}

void write_file(const fs::path& path, const std::string& bytes) {
  fs::remove(path);
  std::ofstream(path, std::ios::binary) << bytes;
}

/// A part, taken apart as docs/checkpoints.md describes it.
struct Dissected {
  Json header;
  std::string data;

  explicit Dissected(const std::string& bytes) {
    std::uint64_t length = 0;
    std::memcpy(&length, bytes.data(), 8);
    header = Json::parse(bytes.substr(8, length));
    data = bytes.substr(8 + length);
  }

  /// All that precedes `data` in the file.
  [[nodiscard]] std::string printed_header() const {
    std::string bytes = std::string(8, '\0') + header.dump();
    const std::uint64_t length = bytes.size() - 8;
    std::memcpy(bytes.data(), &length, 8);
    return bytes;
  }

  /// Has the part hold `json` as its rank's state, with the right checksum.
  void set_rank_state(const Json& json) {
    const std::string source = json.dump();
    header["replaced"] = header["rank_state.json"];
    header["rank_state.json"]["shape"] = {source.size()};
    header["rank_state.json"]["data_offsets"] = {data.size(), data.size() + source.size()};
    header["__metadata__"]["rank_state.json"] = checksum_of(source);
    data += source;
  }

  [[nodiscard]] Json rank_state() const {
    const auto ends = header["rank_state.json"]["data_offsets"].get<std::vector<std::size_t>>();
    return Json::parse(data.substr(ends[0], ends[1] - ends[0]));
  }
};

/// A copy of the fixture, which a test changes with checksums that are right again.
struct CheckpointDamage : ::testing::Test {
  CheckpointDamage() { fs::copy(fixture(), path, fs::copy_options::recursive); }

  [[nodiscard]] fs::path part(const fs::path& folder, int rank) const {
    return checkpoint::part_file(folder, original["id"], rank);
  }

  void write_manifest(Json json, int version = 1) const {
    const std::string opening =
        text(R"({"format":"isograd-checkpoint","version":)", version, R"(,"checksum":")");
    for (const char* key : {"format", "version", "checksum"}) {
      json.erase(key);
    }
    std::string source = opening + std::string(16, '0') + "\"," + json.dump().substr(1);
    write_file(manifest, source.replace(opening.size(), 16, checksum_of(source)));
  }

  void write_part(int rank, const Dissected& contents) const {
    const std::string header = contents.printed_header();
    write_file(part(path, rank), header + contents.data);
    Json json = original;
    json["parts"][rank] = {{"bytes", header.size() + contents.data.size()},
                           {"checksum", checksum_of(header)}};
    write_manifest(json);
  }

  /// Empty if it loads. Otherwise nothing may have changed.
  [[nodiscard]] std::string refusal() const {
    const auto model = fixture_model();
    auto parameters = model->named_parameters();
    torch::optim::Adam optimizer({parameters["head.weight"], parameters["head.bias"]}, 3.0);
    try {
      load(path, {.model = model, .optimizer = &optimizer});
      return "";
    } catch (const Error& error) {
      for (const at::Tensor& parameter : model->parameters()) {
        EXPECT_TRUE(parameter.eq(-1).all().item<bool>());
      }
      EXPECT_TRUE(optimizer.state().empty());
      EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), 3.0);
      EXPECT_THAT(error.what(), HasSubstr(path.string()));
      return error.what();
    }
  }

  [[nodiscard]] std::string refusal_with(const char* pointer, const Json& value) const {
    Json json = original;
    json[Json::json_pointer(pointer)] = value;
    write_manifest(json);
    return refusal();
  }

  const ScratchFolder scratch;
  const fs::path path = scratch.path() / "checkpoint";
  const fs::path manifest = path / "manifest.json";
  const Json original = Json::parse(read_file(fixture() / "manifest.json"));
};

TEST_F(CheckpointDamage, NoticesAChangeOfAnyByte) {
  for (const fs::path& file : {manifest, part(path, 0), part(path, 1), part(path, 2)}) {
    const std::string bytes = read_file(file);
    for (std::size_t at = 0; at < bytes.size(); ++at) {
      std::string changed = bytes;
      changed[at] ^= 1;
      write_file(file, changed);
      std::string message = refusal();
      if (message.empty()) {
        message = error_of<Error>([&] { load_rank_states(path); });
      }
      ASSERT_THAT(message, HasSubstr(file.string())) << "byte " << at;
    }
    write_file(file, bytes);
  }
  EXPECT_EQ(refusal(), "");
}

TEST_F(CheckpointDamage, RefusesMissingAndShortParts) {
  fs::resize_file(part(path, 2), 9);
  EXPECT_THAT(refusal(), AllOf(HasSubstr("rank-00002"), HasSubstr("has 9 bytes instead of")));
  fs::remove(part(path, 1));
  EXPECT_THAT(refusal(), AllOf(HasSubstr("rank-00001"), HasSubstr("No such file")));
}

TEST_F(CheckpointDamage, RefusesForeignNewerAndOversizedManifests) {
  write_file(manifest, R"({"format":"other"})");
  EXPECT_THAT(refusal(), HasSubstr("is not the manifest of an isograd checkpoint"));
  write_file(manifest, R"({"format":"isograd-checkpoint","version":4})");
  EXPECT_THAT(refusal(), HasSubstr("has version 4 of the format"));
  write_file(manifest, std::string(1'000'000, '['));
  EXPECT_THAT(refusal(), HasSubstr("nested more than 128 deep"));
  fs::resize_file(manifest, std::int64_t{1} << 30);
  EXPECT_THAT(refusal(), HasSubstr("but may have 67108864"));
}

TEST_F(CheckpointDamage, RefusesImpossibleContentsUnderARightChecksum) {
  EXPECT_EQ(refusal_with("/extra", 1), "");
  EXPECT_THAT(refusal_with("/id", "0000000000000000000000000/../../"), HasSubstr("its id is not"));
  const char* shape = "/tensors/extra['mask']/shape";
  const std::int64_t large = std::int64_t{1} << 32;
  EXPECT_THAT(refusal_with(shape, {large, large}), HasSubstr("a length of extra['mask']"));
  EXPECT_THAT(refusal_with(shape, {0, large, large}), HasSubstr("a length of extra['mask']"));
  EXPECT_THAT(refusal_with(shape, {large}), HasSubstr("the share of extra['mask']"));
  EXPECT_THAT(refusal_with(shape, {1, 2}), HasSubstr("lacks its piece of extra['mask']"));
  EXPECT_THAT(refusal_with("/tensors/extra['mask']",
                           {{"dtype", "bool"}, {"shape", {large}}, {"first", 0}, {"share", large}}),
              HasSubstr("no room for extra['mask']"));
  EXPECT_THAT(refusal_with("/extra", {{"tensor", "x"}}), HasSubstr("refers to the tensor x"));
  EXPECT_THAT(refusal_with("/optimizer/states/head.bias/exp_avg", "x"), HasSubstr("exp_avg"));
}

void collect_nodes(Json& json, std::vector<Json*>& nodes) {
  if (json.is_structured()) {
    for (Json& child : json) {
      nodes.push_back(&child);
      collect_nodes(child, nodes);
    }
  }
}

void mutate(Json& json, std::mt19937_64& random) {
  static const Json oddities = Json::parse(
      R"([null, true, 0, 1, -1, 3, 0.5, 2147483648, 1152921504606846976, 9223372036854775807,
          -9223372036854775808, 18446744073709551615, "", "../x", "complex128", "bool", "int64",
          "U8", [], [0], [4294967296, 4294967296], {}, {"float": "nan"}, {"dict": [[[], 1]]}])");
  std::vector<Json*> nodes;
  collect_nodes(json, nodes);
  Json& node = *nodes[random() % nodes.size()];
  const auto choice = random() % 4;
  if (choice == 0 && node.is_number_integer()) {
    node = node.get<std::uint64_t>() + random() % 5 - 2;
  } else if (choice == 0 && node.is_structured() && !node.empty()) {
    node.erase(std::next(node.begin(), static_cast<int>(random() % node.size())));
  } else if (choice == 1) {
    node = *nodes[random() % nodes.size()];
  } else {
    node = oddities[random() % oddities.size()];
  }
}

std::int64_t fuzz_rounds() {
  return parse_integer(variable("ISOGRAD_FUZZ_ROUNDS").value_or("1500"), "ISOGRAD_FUZZ_ROUNDS", 100,
                       1'000'000'000);
}

/// Any outcome will do but a crash, another type of error, or a change before a refusal.
TEST_F(CheckpointDamage, SurvivesMutationsBehindTheChecksums) {
  const std::int64_t rounds = fuzz_rounds();
  const auto succeeds = [](const std::function<void()>& action) {
    try {
      action();
      return true;
    } catch (const Error&) {
      return false;
    }
  };
  std::int64_t loaded = 0;
  for (std::int64_t seed = 0; seed < rounds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const int rank = static_cast<int>(random() % 3);
    const std::string bytes = read_file(part(fixture(), rank));
    Dissected contents(bytes);
    if (seed % 4 < 2) {
      Json json = original;
      const bool has_frozen = seed % 3 == 0;
      if (has_frozen) {
        json["model"]["table.weight"] = {{"frozen", {41, 100}}};
      }
      for (int count = 0; count <= seed % 4; ++count) {
        mutate(json, random);
      }
      write_manifest(json, has_frozen ? 2 : 1);
    } else {
      if (seed % 4 == 2) {
        mutate(contents.header, random);
      } else {
        Json state = contents.rank_state();
        mutate(state, random);
        contents.set_rank_state(state);
      }
      write_part(rank, contents);
    }
    EXPECT_NO_THROW({
      loaded += refusal().empty() && succeeds([&] { load_rank_states(path); }) ? 1 : 0;
      if (seed % 5 == 0) {
        succeeds([&] { checkpoint::export_model(path, scratch.path() / "export"); });
      }
    });
    write_file(part(path, rank), bytes);
  }
  // Some mutations are harmless, and would be refused too if their checksums were wrong.
  EXPECT_GT(loaded, rounds / 50);
  EXPECT_LT(loaded, rounds / 2);
}

/// safetensors has no checksums, so damage to the elements themselves goes unnoticed.
TEST(SafetensorsDamage, SurvivesMutationsOfShardsAndTheirIndex) {
  const ScratchFolder scratch;
  const fs::path folder = scratch.path() / "model";
  checkpoint::export_model(fixture(), folder, {.max_shard_bytes = 400});
  const std::set<fs::path> files = tree_of(folder);
  ASSERT_EQ(files.size(), 4);

  const std::int64_t rounds = fuzz_rounds();
  std::int64_t loaded = 0;
  for (std::int64_t seed = 0; seed < rounds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const fs::path file = *std::next(files.begin(), static_cast<int>(random() % files.size()));
    const std::string bytes = read_file(file);
    std::string changed = bytes;
    if (seed % 8 == 0) {
      changed.resize(random() % (bytes.size() + 8));
    } else if (seed % 8 < 3) {
      changed[random() % std::min<std::size_t>(bytes.size(), 300)] = static_cast<char>(random());
    } else if (file.extension() == ".json") {
      Json index = Json::parse(bytes);
      mutate(index, random);
      changed = index.dump();
    } else {
      Dissected contents(bytes);
      mutate(contents.header, random);
      changed = contents.printed_header() + contents.data;
    }
    write_file(file, changed);

    const auto model = fixture_model();
    try {
      load(folder, {.model = model});
      EXPECT_FALSE(model->parameters()[0].eq(-1).all().item<bool>());
      ++loaded;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr(folder.string()));
      for (const at::Tensor& parameter : model->parameters()) {
        EXPECT_TRUE(parameter.eq(-1).all().item<bool>());
      }
    }
    write_file(file, bytes);
  }
  EXPECT_GT(loaded, rounds / 50);
  EXPECT_LT(loaded, rounds / 2);
}

}  // namespace
}  // namespace isograd::testing
