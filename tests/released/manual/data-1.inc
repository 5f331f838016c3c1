const hearth::data::MarketData market = hearth::data::read_bars("prices");  // a file or a folder
const torch::Tensor closes = market.series.at(0).close;

hearth::data::DbnReader reader("trades.dbn.zst");
for (hearth::data::DbnRecords records; reader.read(records);) std::cout << records.trades.size() << '\n';
