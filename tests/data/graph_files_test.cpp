#include <hearth/data/graph_files.hpp>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

using namespace std::string_literals;

data::EdgeList edges_from(const std::string& text, const data::EdgeListOptions& options = {}) {
  return data::read_edge_list(TempFolder().write("edges.csv", text), options);
}

Tensor matrix_from(const std::string& text) {
  return data::read_matrix_market(TempFolder().write("m.mtx", "%%MatrixMarket matrix " + text))
      .to_dense();
}

std::string utf16(const std::string& ascii) {
  std::string bytes = "\xff\xfe";
  for (const char c : ascii) bytes += {c, '\0'};
  return bytes;
}

TEST(EdgeList, ReadsTheSameEdgesHoweverTheyWereSaved) {
  for (
      const std::string& text : {
          "source,target,weight\n0,1200,0.5\n3,2,1250\n"s,
          "\xef\xbb\xbfSource;Target;Weight\r\n0;1.200;0,5\r\n3;2;1.250,0\r\n;;\r\n"s,
          "My graph\nMade in 2024, by me\n\nWEIGHT\t\"Target\"\tsource\r.5\t1200\t0\r1.25e3\t2.0\t3"s,
          "# From source to target\n# FromNodeId\tToNodeId\tweight\n0\t1200\t0.5\n3\t2\t1250\n"s,
          "% a comment\n 0  1200   0.5\n\n3\t2 1250 # another\n"s,
          "note,src,dst,weight\n\"a, \"\"b\"\"\nc\",0,\"1,200\",0.5\n,3,2,\"$1,250.00\"\n"s,
          "Links from 2019 to 2020\n0 1200 0.5\n3 2 1250\n"s,
          "citing,cited,weight\n0,1200,0.5\n3,2,1250\n"s,
          "target_node,source_node,w\n1200,0,0.5\n2,3,1250\n"s,
          utf16("source\ttarget\tweight\r\n0\t1200\t0.5\r\n3\t2\t1250\r\n"),
      }) {
    SCOPED_TRACE(text);
    const data::EdgeList list = edges_from(text);
    EXPECT_TRUE(close(list.edge_index, torch::tensor({{0, 3}, {1200, 2}}), 0));
    EXPECT_TRUE(close(list.edge_weight, torch::tensor({0.5, 1250.0}), 0));
    EXPECT_EQ(list.num_nodes, 1201);
  }
}

TEST(EdgeList, CompactsSparseIds) {
  const auto list = edges_from("90000000000 7\n7 40\n", {.compact_ids = true});
  EXPECT_TRUE(list.edge_index.equal(torch::tensor({{2, 0}, {0, 1}})));
  EXPECT_TRUE(
      list.node_ids.equal(torch::tensor({int64_t{7}, int64_t{40}, int64_t{90'000'000'000}})));
  EXPECT_EQ(edges_from("source,target\n").edge_index.sizes(), at::IntArrayRef({2, 0}));
}

TEST(EdgeList, ErrorsNameTheFileTheLineAndTheCause) {
  EXPECT_ERROR(edges_from("source,target\n0,1\n2,x\n"),
               "edges.csv:3: column \"target\" is \"x\"; expected a whole");
  EXPECT_ERROR(edges_from("0.5 1\n1 2\n"), "edges.csv:1: field 1 is \"0.5\"");
  EXPECT_ERROR(edges_from("0 1\n-1 2\n"), "edges.csv:2: field 1 is \"-1\"; expected 0 to");
  EXPECT_ERROR(edges_from("0 1\n2\n"), "edges.csv:2: field 2 is empty");
  EXPECT_ERROR(edges_from("0,1\n1,2,3\n"), "edges.csv:2: the row has 3 fields; expected 2");
  EXPECT_ERROR(edges_from("0 5\n", {.num_nodes = 5}), "expected 0 to 4");
  EXPECT_ERROR(edges_from(",paper_a,paper_b\n0,35,1033\n"), "edges.csv:1: these names do not say");
  EXPECT_ERROR(edges_from("1,x\n0,1\n"), "edges.csv:1: expected two node ids");
  EXPECT_ERROR(edges_from(""), "the file is empty");
  EXPECT_ERROR(edges_from("a,b\nc,d\n"), "found no table");
  EXPECT_ERROR(edges_from("\x1f\x8b\x08"), "compressed");
  EXPECT_ERROR(data::read_edge_list("no such file"), "no such file: cannot open");
}

TEST(EdgeList, AnAmbiguousNumberNeedsTheOption) {
  const std::string text = "source;target;weight\n0;1;1,250\n";
  EXPECT_ERROR(edges_from(text), "set the decimal mark option");
  EXPECT_EQ(edges_from(text, {.decimal_mark = data::DecimalMark::Comma}).edge_weight.item<float>(),
            1.25);
  EXPECT_EQ(edges_from(text, {.decimal_mark = data::DecimalMark::Point}).edge_weight.item<float>(),
            1250);
}

TEST(MatrixMarket, ReadsEachFormatAndSymmetry) {
  EXPECT_TRUE(
      close(matrix_from("coordinate real general\n% c\n\n2 3 3\n2 3 1.5D0\n1 1 -2\n2 3 1\n"),
            torch::tensor({{-2.0, 0.0, 0.0}, {0.0, 0.0, 2.5}})));
  EXPECT_TRUE(close(matrix_from("Coordinate Pattern Symmetric\r\n2 2 2\r\n1 1\r\n2 1\r\n"),
                    torch::tensor({{1, 1}, {1, 0}})));
  EXPECT_TRUE(close(matrix_from("array integer general\n2 2\n1\n2\n3\n4\n"),
                    torch::tensor({{1, 3}, {2, 4}})));
  EXPECT_TRUE(
      close(matrix_from("array real symmetric\n2 2\n1\n2\n3\n"), torch::tensor({{1, 2}, {2, 3}})));
  EXPECT_TRUE(close(matrix_from("array real skew-symmetric\n3 3\n1\n2\n3\n"),
                    torch::tensor({{0, -1, -2}, {1, 0, -3}, {2, 3, 0}})));
}

TEST(MatrixMarket, RefusesDamage) {
  EXPECT_ERROR(matrix_from("coordinate real general\n2 2 999999999999\n1 1 1\n"),
               "ends after 1 of its");
  EXPECT_ERROR(matrix_from("array real general\n2000000000 2000000000\n1\n"),
               "ends after 1 of its");
  EXPECT_ERROR(matrix_from("coordinate real general\n2 2 1\n0 1 1\n"),
               "m.mtx:3: the row is \"0\"; expected 1 to 2");
  EXPECT_ERROR(matrix_from("coordinate real general\n2 2 1\n1 1 1\n2 2 1\n"),
               "m.mtx:4: there are more");
  EXPECT_ERROR(matrix_from("coordinate real general\n2 2 1\n1 1 nan\n"),
               "expected a finite number");
  EXPECT_ERROR(matrix_from("coordinate real general\n2 2 1\n1 1 1e99\n"), "overflows Float");
  EXPECT_ERROR(matrix_from("coordinate complex general\n1 1 0\n"), "says \"complex\"");
}

TEST(NodeDataset, ReadsAFolderAndChecksThatItsFilesAgree) {
  TempFolder folder;
  const auto read = [&] { return data::read_node_dataset(folder.path()); };
  folder.write("features.mtx", "%%MatrixMarket matrix coordinate pattern general\n4 2 1\n3 2\n");
  EXPECT_ERROR(read(), "has no nodes.csv");
  folder.write("edges.txt", "0 1\n3 2\n");
  folder.write("nodes.csv", "split,id,label\nTest,3,0\ntrain,0,2\n,1,\nvalidation,2,1\n");
  const data::NodeDataset dataset = read();
  EXPECT_TRUE(dataset.labels.equal(torch::tensor({2, -1, 1, 0})));
  EXPECT_TRUE(
      at::cat({dataset.train, dataset.validation, dataset.test}).equal(torch::tensor({0, 2, 3})));
  EXPECT_EQ(dataset.num_classes, 3);
  folder.write("edges.txt", "0 4\n");
  EXPECT_ERROR(read(), "edges.txt:1: field 2 is \"4\"; expected 0 to 3");
  folder.write("nodes.csv", "id,label,split\n0,1,train\n0,1,test\n");
  EXPECT_ERROR(read(), "nodes.csv:3: node 0 is already in line 2");
  folder.write("nodes.csv", "id,label,split\n0,1,train\n");
  EXPECT_ERROR(read(), "there are 1 nodes, but features.mtx has 4 rows");
  folder.write("nodes.csv", "id,label,split\n0,1,tarin\n");
  EXPECT_ERROR(read(), "is \"tarin\"; expected train, val, test or none");
  folder.write("nodes.csv", "id,label,split\n0,1,тест\n");
  EXPECT_ERROR(read(), "is \"тест\"");
}

TEST(PublicGraphs, HaveTheirKnownSizes) {
  SKIP_WITHOUT(public_data("cora"));
  const auto cora = data::read_node_dataset(public_data("cora"));
  EXPECT_EQ(cora.features.sizes(), at::IntArrayRef({2708, 1433}));
  EXPECT_EQ(std::tuple(cora.edge_index.size(1), cora.train.numel(), cora.validation.numel(),
                       cora.test.numel()),
            std::tuple(10556, 140, 500, 1000));
  const auto routers =
      data::read_edge_list(public_data("edge-lists/as20graph.txt"), {.compact_ids = true});
  EXPECT_EQ(std::pair(routers.num_nodes, routers.edge_index.size(1)),
            std::pair(int64_t{6474}, int64_t{26467}));
  EXPECT_EQ(
      data::read_edge_list(public_data("edge-lists/votes.txt"), {.compact_ids = true}).num_nodes,
      7115);
  const auto matrix = [](const std::string& name) {
    return data::read_matrix_market(public_data("matrix-market/" + name + ".mtx")).to_dense();
  };
  EXPECT_TRUE(close(matrix("west0067_jumbled"), matrix("west0067"), 0));
  EXPECT_TRUE(close(matrix("LFAT5"), matrix("LFAT5").t(), 0));
  EXPECT_EQ(matrix("karate").sum().item<float>(), 156);
  EXPECT_EQ(matrix("lp_afiro").sizes(), at::IntArrayRef({27, 51}));
}

}  // namespace
}  // namespace hearth::testing
