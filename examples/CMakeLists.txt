foreach(example train_gat train_lm train_stock_gnn)
  add_library(${example}_objects OBJECT ${example}.cpp) # The tests link these with the emulator.
  target_link_libraries(${example}_objects PUBLIC hearth_program)
  add_executable(${example})
  target_link_libraries(${example} PRIVATE ${example}_objects)
  install(TARGETS ${example})
endforeach()
