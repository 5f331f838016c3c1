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
  EXPECT_ERROR(edges_from("a\nb\n"), "found no table");
  EXPECT_ERROR(edges_from("PK\3\4\24\0\0\0"s), "as a workbook or an archive does");
  EXPECT_ERROR(data::read_edge_list("no such file"), "no such file: cannot open");
}

/// Each edge as "source>target:weight ".
std::string listed(const data::EdgeList& list) {
  std::ostringstream out;
  for (int64_t i = 0; i < list.edge_index.size(1); ++i) {
    const auto name = [&](int64_t end) {
      const auto id = list.edge_index[end][i].item<int64_t>();
      return list.node_names.empty() ? std::to_string(id) : list.node_names.at(id);
    };
    out << name(0) << '>' << name(1);
    if (list.edge_weight.defined()) out << ':' << list.edge_weight[i].item<float>();
    out << ' ';
  }
  return out.str();
}

std::string listed(const std::string& text, const data::EdgeListOptions& options = {}) {
  return listed(edges_from(text, options));
}

TEST(EdgeList, ReadsWhatOtherLibrariesWrite) {
  for (const char* text : {
           "3 1 {'weight': 0.5}\n1 2 {'weight': 2}\n",
           "3,1,{'k': 'a, b', 'weight': np.float64(0.5)}\n1,2,{'weight': 2.0, 'k': 1}\n",
           "source,target,weights\n3,1,0.5\n1,2,2\n",
           ",source,target,weight\n0,3,1,0.5\n1,1,2,2\n",
           "%%MatrixMarket matrix coordinate real general\n%\n5 5 2\n4 2 0.5\n2 3 2\n",
       }) {
    EXPECT_EQ(listed(text), "3>1:0.5 1>2:2 ") << text;
  }
  EXPECT_EQ(listed("0 1 {}\n"), "0>1 ");
  const data::EdgeList partly = edges_from("0 1 {'color': 'red'}\n1 2 {'weight': 3}\n");
  EXPECT_EQ(listed(partly), "0>1:1 1>2:3 ");
  EXPECT_THAT(partly.report.text(),
              ::testing::AllOf(HasSubstr("columns: color"), HasSubstr("get 1")));
  EXPECT_EQ(listed("0 1 {'km': 7}\n", {.columns = {{"weight", "km"}}}), "0>1:7 ");
  EXPECT_EQ(edges_from("%%MatrixMarket matrix coordinate pattern general\n9 9 1\n1 2\n").num_nodes,
            9);
  EXPECT_EQ(listed("%%MatrixMarket matrix array real general\n2 2\n0\n4\n0\n0\n"), "1>0:4 ");
  EXPECT_ERROR(listed("%%MatrixMarket matrix coordinate pattern general\n2 3 0\n"), "is 2 by 3");
}

TEST(EdgeList, AddsTheReversesThatAnUndirectedFileLacks) {
  using data::EdgeDirection;
  const std::string gephi = "Source,Target,Type,Id,Weight\n0,1,Undirected,0,5\n1,2,Directed,1,6\n";
  EXPECT_EQ(listed(gephi), "0>1:5 1>2:6 1>0:5 ");
  EXPECT_EQ(listed(gephi, {.direction = EdgeDirection::Directed}), "0>1:5 1>2:6 ");
  EXPECT_EQ(listed("# Undirected graph: a.txt\n0 1\n"), "0>1 1>0 ");
  EXPECT_EQ(listed("% sym unweighted\n1 2\n"), "1>2 2>1 ");
  EXPECT_EQ(listed("%%MatrixMarket matrix coordinate pattern symmetric\n2 2 2\n2 1\n1 1\n"),
            "1>0 0>0 0>1 ");
  EXPECT_EQ(listed("0 1\n1 0\n2 2\n2 0\n", {.direction = EdgeDirection::Undirected}),
            "0>1 1>0 2>2 2>0 0>2 ");
  EXPECT_THAT(edges_from("source,target,type\n0,1,cites\n").report.ignored_columns,
              ::testing::ElementsAre("type"));
  EXPECT_ERROR(listed(gephi + "2,3,Undirectd,2,1\n"), "edges.csv:4: column \"Type\"");
}

TEST(EdgeList, IdsMayBeText) {
  for (const char* text :
       {"from;to\nann;#bo\n#bo;\"c \"\"3\"\"\"\n", "ann\t#bo\nann\tann\n#bo\tc \"3\"\n"}) {
    EXPECT_THAT(edges_from(text).node_names, ::testing::ElementsAre("ann", "#bo", "c \"3\""))
        << text;
  }
  EXPECT_EQ(listed("ann bo {}\n"), "ann>bo ");
  EXPECT_EQ(listed("a,b\nc,d\n", {.columns = {{"source", "1"}, {"target", "2"}}}), "a>b c>d ");
  EXPECT_ERROR(listed("cites,cited\na,b\nb,c\n"), "whether this line is a header or an edge");
  const std::string mixed = "brad97\tbrad97\nzhang99\t007\n007\t7\n8\t7\n";
  EXPECT_ERROR(listed(mixed), "edges.csv:2: expected two node ids that are numbers");
  EXPECT_ERROR(listed("a b\nc d\ne f\n1 2\n"), "--text-ids");
  EXPECT_EQ(listed("Edge list\nEdge count\n0 1\n"), "0>1 ");
  EXPECT_EQ(listed("San Jose,Boston\nSan Diego,Boston\n"), "San Jose>Boston San Diego>Boston ");
  EXPECT_EQ(listed("10.0.0.1 10.0.0.2\n10.0.0.2 1-2\n"), "10.0.0.1>10.0.0.2 10.0.0.2>1-2 ");
  EXPECT_ERROR(listed("a b 1\nc d 2\ne f\n"), "edges.csv:3: field 3 is empty");
  EXPECT_ERROR(listed("Jean Valjean Cosette {'weight': 3}\nMarius Cosette {}\n"),
               "ids with blanks");
  EXPECT_EQ(listed(mixed, {.text_ids = true}), "brad97>brad97 zhang99>007 007>7 8>7 ");
  EXPECT_ERROR(listed("source,target\n#N/A,3\n1,2\n"),
               "edges.csv:2: column \"source\" is \"#N/A\"");
  EXPECT_ERROR(listed("source,target\na,b\n#REF!,b\n"),
               "edges.csv:3: column \"source\" is \"#REF!\"");
}

TEST(EdgeList, TheUserSettlesTheColumns) {
  const std::string indexed = "0,3,1\n1,1,2\n2,2,4\n";
  EXPECT_THAT(edges_from(indexed).report.text(), HasSubstr("only counts the rows"));
  const data::ColumnChoices shifted{{"source", "2"}, {"target", "3"}};
  EXPECT_EQ(listed(indexed, {.columns = shifted}), "3>1 1>2 2>4 ");
  EXPECT_EQ(listed(",0,1\n" + indexed, {.columns = shifted}), "3>1 1>2 2>4 ");
  EXPECT_EQ(listed("\"from\" \"to\"\n\"1\" 3 1\n\"2\" 1 2\n\"3\" 2 4\n"), "3>1 1>2 2>4 ");
  EXPECT_ERROR(listed("0 1 {'km': 1}\n", {.columns = {{"weight", "m"}}}),
               "no edge has the attribute");
  EXPECT_EQ(listed("n,a,b\n" + indexed, {.columns = shifted}), "3>1 1>2 2>4 ");
  EXPECT_EQ(listed("Вес;Куда;Откуда\n2;1;0\n",
                   {.columns = {{"source", "откуда"}, {"target", "Куда"}, {"weight", "1"}}}),
            "0>1:2 ");
  EXPECT_EQ(listed("source,target,weight\n0,1,x\n", {.columns = {{"weight", ""}}}), "0>1 ");
  EXPECT_EQ(listed("source,from,target\n0,0,1\n"), "0>1 ");
  EXPECT_ERROR(listed("source,from,target\n0,2,1\n"),
               "column \"source\" and column \"from\" could both be the source");
  EXPECT_ERROR(listed(indexed, {.columns = {{"source", "1"}, {"target", "1"}}}),
               "field 1 cannot be both the source and the target");
  EXPECT_ERROR(listed("0 1 1 1700\n"), "--columns source=1,target=2");
  EXPECT_ERROR(listed(indexed, {.columns = {{"sorce", "1"}}}), "expected one of source, target");
  EXPECT_ERROR(listed("source,target\n0,1\n", {.columns = {{"weight", "km"}}}),
               "no column \"km\". The columns are \"source\", \"target\"");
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
  EXPECT_TRUE(close(matrix_from("array unsigned-integer general\n2 2\n1\n2\n3\n4\n"),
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
  EXPECT_ERROR(matrix_from("coordinate real symmetric\n2 2 2\n2 1 1\n1 2 1\n"), "is given twice");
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

class GraphFolder : public ::testing::Test {
 protected:
  GraphFolder() {
    folder.write("nodes.csv", "id,label,split\n0,1,train\n1,0,val\n2,1,test\n");
    folder.write("edges.csv", "source,target\n0,2\n");
    folder.write("features.csv", "1,2\n3,4\n5,6\n");
  }

  data::NodeDataset with(const char* name, const std::string& text,
                         const data::NodeDatasetOptions& options = {}) {
    folder.write(name, text);
    return data::read_node_dataset(folder.path(), options);
  }

  TempFolder folder;
};

TEST_F(GraphFolder, FeaturesMayBeATable) {
  for (const char* text : {"1,2\n3,4\n5,6\n", "1.0e0 2\n3 4\n5 6\n", "a;b\n1,0;2\n3;4\n5;6\n",
                           "0,1\n1,2\n3,4\n5,6\n", ",0,1\n0,1,2\n1,3,4\n2,5,6\n",
                           "a,id,b\n5,2,6\n1,0,2\n3,1,4\n", "id,0,1\n1,3,4\n0,1,2\n2,5,6\n",
                           "3 2\n2 5 6\n0 1 2\n1 3 4\n", "a,b,label\n1,2,1\n3,4,0\n5,6,1\n"}) {
    EXPECT_TRUE(close(with("features.csv", text).features, at::arange(1.0, 7.0).view({3, 2}), 0))
        << text;
  }
  EXPECT_ERROR(with("features.csv", "1,NaN\n3,4\n5,6\n"), "features.csv:1: field 2 is \"NaN\"");
  EXPECT_ERROR(with("features.csv", "9,9\n1,2\n3,4\n5,6\n"), "has 4 rows");
  EXPECT_ERROR(with("features.csv", "1,2\n3,4\n"), "has 2 rows; expected one for each of the 3");
  EXPECT_ERROR(with("features.csv", "a,b\n1,2\n3,\n5,6\n"),
               "features.csv:3: column \"b\" is empty");
  EXPECT_ERROR(with("features.csv", "id,a\n0,1\n0,2\n2,3\n"),
               "features.csv:3: node 0 is already in line 2");
}

TEST_F(GraphFolder, IdsAndLabelsMayBeText) {
  const char* nodes = "id,label,split\nc,Theory,train\na,Cases,val\nb,NA,NA\n";
  EXPECT_ERROR(with("nodes.csv", nodes),
               "edges.csv:2: column \"source\" is \"0\"; expected an id of the nodes file");
  folder.write("features.csv", "a,3,4\nb,5,6\nc,1,2\n");
  const data::NodeDataset named = with("edges.csv", "source,target\nb,c\n");
  EXPECT_THAT(named.node_names, ::testing::ElementsAre("c", "a", "b"));
  EXPECT_THAT(named.class_names, ::testing::ElementsAre("Cases", "Theory"));
  EXPECT_TRUE(named.labels.equal(torch::tensor({1, 0, -1})));
  EXPECT_TRUE(named.edge_index.flatten().equal(torch::tensor({2, 0})));
  EXPECT_TRUE(close(named.features, at::arange(1.0, 7.0).view({3, 2}), 0));
}

TEST_F(GraphFolder, AccountsForItsFilesAndColumns) {
  folder.write("edges.txt", "1 2\n");
  const data::NodeDataset indexed =
      with("nodes.csv", ",label,split,age\n1,0,val,9\n0,1,train,9\n2,1,test,9\n");
  EXPECT_TRUE(indexed.labels.equal(torch::tensor({1, 0, 1})));
  EXPECT_EQ(indexed.report.text(), "Ignored files: edges.txt\nIgnored columns: age\n");
  const char* gephi = "Id,Label,class,split\n0,0,0,train\n1,1,1,val\n2,2,0,test\n";
  EXPECT_ERROR(with("nodes.csv", gephi),
               "column \"Label\" and column \"class\" could both be the label");
  EXPECT_EQ(with("nodes.csv", gephi, {.columns = {{"label", "class"}}}).num_classes, 2);
  const data::ColumnChoices places{{"id", "1"}, {"label", "2"}, {"split", "3"}};
  EXPECT_EQ(with("nodes.csv", "Nr;Klasse;Teil\n0;4;train\n1;NA;\n2;NA;nan\n", {.columns = places})
                .num_classes,
            5);
  const char* without_ids = "label,split\n0,train\n1,val\n0,test\n";
  EXPECT_ERROR(with("nodes.csv", without_ids), "--columns id=");
  EXPECT_EQ(with("nodes.csv", without_ids, {.columns = {{"id", ""}}}).num_nodes(), 3);
  EXPECT_ERROR(with("nodes.csv", "id,label,split\n0,0,train\n1,l,val\n2,1,test\n"),
               "nodes.csv:3: column \"label\" is \"l\"");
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
